"""When a peer is gone, the backward pass of `DataParallel` aborts the process. No `except` or `finally` runs.

Seen in paddlepaddle 3.2.2 and 3.3.1. It exits 1 if the defect shows. Paddle's store listens on every address, so run:

    unshare -rn sh -c 'ip link set lo up && python paddle_dead_peer_aborts.py'
"""

import os
import signal
import sys

import paddle
import paddle.distributed as dist


def train():
    dist.init_parallel_env()
    model = paddle.DataParallel(paddle.nn.Linear(1, 1))
    model(paddle.ones([1, 1])).backward()
    if dist.get_rank() == 0:
        try:
            model(paddle.ones([1, 1])).backward()
        except Exception as error:
            print(f"rank 0 caught {error!r}", flush=True)
    os._exit(0)


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    job = dist.spawn(train, nprocs=2, join=False, backend="gloo", ips="127.0.0.1")
    survivor = job.processes[0]
    survivor.join(300)
    survivor.kill()
    print(f"rank 0's exit code: seen {survivor.exitcode} (-6 is SIGABRT), due 0 after an exception")
    sys.exit(int(survivor.exitcode == -signal.SIGABRT))
