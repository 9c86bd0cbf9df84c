"""With no optimizer, `dist_sync` answers a row-sparse pull with other rows than were asked for.

The server keeps only the pushed rows, and then reads them as if it held all.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_sparse_rows_misplaced.py   (exits 1 if the defect shows)
"""

import sys

import mxnet_job

mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
store.init(0, mx.nd.ones((4, 1)).tostype("row_sparse"))
store.push(0, mx.nd.array([[0], [1], [2], [3]]).tostype("row_sparse"))  # rows 1 to 3
out = mx.nd.sparse.zeros("row_sparse", (4, 1))
store.row_sparse_pull(0, out=out, row_ids=mx.nd.array([1]))
seen = out.asnumpy()[1, 0]
print(f"row 1: seen {seen}, due 2.0")
sys.exit(int(seen != 2))
