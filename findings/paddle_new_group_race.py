"""On gloo, `new_group` now and then hangs or raises, and so does `fleet.init`, which calls it.

Every group publishes its ranks' addresses under the same keys of the store, so a rank may read a peer's old address.
Seen in paddlepaddle 3.2.2 and 3.3.1. It exits 1 if the defect shows. Paddle's store listens on every address, so run:

    unshare -rn sh -c 'ip link set lo up && python paddle_new_group_race.py'
"""

import multiprocessing
import os
import signal
import sys

import paddle.distributed as dist

GROUPS = 40


def make_groups(made):
    signal.alarm(300)
    dist.init_parallel_env()
    made[dist.get_rank()] = 0
    for _ in range(GROUPS):
        signal.alarm(20)  # a group takes about a second
        dist.new_group([0, 1, 2, 3])
        made[dist.get_rank()] += 1
    dist.barrier()


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    made = multiprocessing.get_context("spawn").RawArray("i", [-1] * 4)
    job = dist.spawn(make_groups, (made,), 4, join=False, backend="gloo", ips="127.0.0.1")
    for process in job.processes:
        process.join()
    print(f"groups made on each rank before a hang or an error: seen {list(made)}, due {GROUPS}")
    sys.exit(2 if min(made) < 0 else int(min(made) < GROUPS))  # 2: the job did not start
