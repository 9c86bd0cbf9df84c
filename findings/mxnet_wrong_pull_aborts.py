"""A pull into an array of the wrong size aborts any worker but rank 0, where a local store raises.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_wrong_pull_aborts.py   (exits 1 if the defect shows)
"""

import sys

import mxnet_job

mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
store.init(0, mx.nd.ones((2, 3)))
try:
    store.pull(0, out=mx.nd.ones((4, 3)))
    mx.nd.waitall()
except mx.MXNetError:
    print(f"rank {store.rank}: the pull was refused, as is due", flush=True)
else:
    sys.exit(f"rank {store.rank}: the pull raised no error")
