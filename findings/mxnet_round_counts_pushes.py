"""On `dist_sync`, two pushes from one of two workers make a round, since the server counts pushes.

Seen in MXNet 1.3.1 and 1.9.1. Run: python mxnet_round_counts_pushes.py   (exits 1 if the defect shows)
"""

import sys
import time

import mxnet_job

mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
store.init(0, mx.nd.zeros(1))
time.sleep(2 * store.rank)
for value in (1, 2):
    store.push(0, mx.nd.array([value * 10**store.rank]))
mx.nd.waitall()
store._barrier()
out = mx.nd.zeros(1)
store.pull(0, out=out)
print(f"the second round: seen {out.asscalar()}, due 22.0")
sys.exit(int(out.asscalar() != 22))
