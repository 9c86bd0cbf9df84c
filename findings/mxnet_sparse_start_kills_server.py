"""A large row-sparse start value kills a server whose share of the rows is all zero.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_sparse_start_kills_server.py   (exits 1 if the defect shows)
"""

import sys

import mxnet_job

mx = mxnet_job.join(servers=2)
store = mx.kv.create("dist_sync")
store.init(0, mx.nd.sparse.row_sparse_array(([[5.0]], [0]), shape=(1_000_000, 1)))
out = mx.nd.sparse.zeros("row_sparse", (1_000_000, 1))
store.row_sparse_pull(0, out=out, row_ids=mx.nd.array([0]))
seen = out.asnumpy()[0, 0]
print(f"row 0: seen {seen}, due 5.0")
sys.exit(int(seen != 5))
