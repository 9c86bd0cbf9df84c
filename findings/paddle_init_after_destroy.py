"""After `destroy_process_group`, `init_parallel_env` returns as if it had worked, and leaves no group to use.

Seen in paddlepaddle 3.2.2 and 3.3.1. It exits 1 if the defect shows. Paddle's store listens on every address, so run:

    unshare -rn sh -c 'ip link set lo up && python paddle_init_after_destroy.py'
"""

import os
import sys

import paddle
import paddle.distributed as dist


def join_twice():
    dist.init_parallel_env()
    dist.barrier()
    dist.destroy_process_group()
    dist.init_parallel_env()
    ones = paddle.ones([1])
    try:
        dist.all_reduce(ones)
    except RuntimeError as error:
        return repr(error)
    return ones.item()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    first_rank, _ = dist.spawn(join_twice, nprocs=2, backend="gloo", ips="127.0.0.1").return_queues
    seen = first_rank.get()
    print(f"1 + 1 in the second job: seen {seen}, due 2.0")
    sys.exit(int(seen != 2.0))
