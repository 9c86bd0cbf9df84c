"""On gloo, `all_reduce` of float16 tensors silently gives infinity, even for 1 + 2.

Seen in paddlepaddle 3.2.2 and 3.3.1. It exits 1 if the defect shows. Paddle's store listens on every address, so run:

    unshare -rn sh -c 'ip link set lo up && python paddle_float16_sum.py'
"""

import os
import sys

import paddle
import paddle.distributed as dist


def add():
    dist.init_parallel_env()
    half = paddle.to_tensor([dist.get_rank() + 1.0], dtype="float16")
    dist.all_reduce(half)
    return float(half.numpy()[0])


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    sums = [queue.get() for queue in dist.spawn(add, nprocs=2, backend="gloo", ips="127.0.0.1").return_queues]
    print(f"1 + 2 in float16, on each rank: seen {sums}, due 3.0")
    sys.exit(int(sums != [3.0, 3.0]))
