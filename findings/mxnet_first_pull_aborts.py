"""A key's first pull, followed at once by a push, now and then aborts a worker other than rank 0.

The pull's thread and the caller's both fill in the key's layout, with no lock. It is a race, so many keys run it.

Seen in MXNet 1.3.1. Run: python mxnet_first_pull_aborts.py   (exits 1 if the defect shows)
"""

import mxnet_job

mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
keys = list(range(5000))
store.init(keys, [mx.nd.zeros(1) for _ in keys])
for key, out, pushed in [(key, mx.nd.zeros(1), mx.nd.ones(1)) for key in keys]:
    store.pull(key, out=out)
    store.push(key, pushed)
mx.nd.waitall()
print("the race was not lost this time")
