"""After a distributed store has refused a push of the wrong size, a correct pull of that key raises.

The refused array has already become the worker's buffer for the key.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_refused_push_spoils_key.py   (exits 1 if the defect shows)
"""

import sys

import mxnet_job

mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
store.init(0, mx.nd.ones((2, 3)))
if store.rank == 0:
    try:
        store.push(0, mx.nd.ones((4, 3)))
    except mx.MXNetError:
        print("the push was refused, as is due")
    try:
        store.pull(0, out=mx.nd.zeros((2, 3)))
    except mx.MXNetError:
        sys.exit("the correct pull was refused too")
