"""`Embedding(sparse_grad=True)` under a Trainer on `dist_sync` aborts the job at the first step.

The server holds the dense weight flattened, so a pushed row does not fit.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_sparse_gradient_aborts.py   (exits 1 if the defect shows)
"""

import sys

import mxnet_job

mx = mxnet_job.join()
table = mx.gluon.nn.Embedding(4, 3, sparse_grad=True)
table.initialize(mx.init.One())
trainer = mx.gluon.Trainer(table.collect_params(), "sgd", {"learning_rate": 0.25}, kvstore="dist_sync")
with mx.autograd.record():
    used = table(mx.nd.array([1]))
used.backward()
trainer.step(1)
seen = table.weight.data().asnumpy()[1].tolist()
print(f"row 1: seen {seen}, due [0.5, 0.5, 0.5]")
sys.exit(int(seen != [0.5] * 3))
