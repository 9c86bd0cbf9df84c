"""Whether a server keeps float64 values in float32 depends on memory that it never initialised.

Here glibc fills new memory with ones, so that it always shows. With 255 for 254 it fills with zeros, and never does.

Seen in MXNet 1.3.1 and 1.9.1. Run: python mxnet_server_precision_unset.py   (exits 1 if the defect shows)
"""

import os
import sys

import mxnet_job

os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0:glibc.malloc.perturb=254")
mx = mxnet_job.join()
store = mx.kv.create("dist_sync")
value = mx.nd.zeros(1, dtype="float64")
store.init(0, value)
store.push(0, value + (1 if store.rank else 2**32))
store.pull(0, out=value)
print(f"2^32 + 1: seen {value.asscalar():.0f}, due {2**32 + 1}")
sys.exit(int(value.asscalar() != 2**32 + 1))
