"""A distributed store takes a push to an int key that was never initialised, where a local one raises.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_unknown_key_accepted.py   (exits 1 if the defect shows)
"""

import sys

import mxnet_job

mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
store.init(0, mx.nd.ones(2))
if store.rank == 0:
    try:
        store.push(7, mx.nd.ones(2))
        mx.nd.waitall()
    except mx.MXNetError:
        print("the push was refused, as is due")
    else:
        sys.exit("the push to key 7 raised no error")
