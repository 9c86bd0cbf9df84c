"""In a CPU build, `all_reduce` with `ReduceOp.AVG` raises AttributeError: it asks for the version of NCCL.

Seen in paddlepaddle 3.2.2 and 3.3.1. It exits 1 if the defect shows. Paddle's store listens on every address, so run:

    unshare -rn sh -c 'ip link set lo up && python paddle_average_on_cpu.py'
"""

import os
import sys

import paddle
import paddle.distributed as dist


def average():
    dist.init_parallel_env()
    value = paddle.to_tensor([2.0 * dist.get_rank()])
    try:
        dist.all_reduce(value, op=dist.ReduceOp.AVG)
    except AttributeError as error:
        return repr(error)
    return value.item()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    job = dist.spawn(average, nprocs=2, backend="gloo", ips="127.0.0.1")
    seen = job.return_queues[0].get()
    print(f"the mean of 0 and 2: seen {seen}, due 1.0")
    sys.exit(int(seen != 1.0))
