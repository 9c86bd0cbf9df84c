"""The Trainer adds float16 gradients up in float16 and divides afterwards, so a mean that fits can overflow.

`multi_precision` does not help, since the sum is taken before the optimizer sees it.
Seen in MXNet 1.3.1 to 1.9.1. Run: python mxnet_gradient_sum_overflows.py   (exits 1 if the defect shows)
"""

import sys

import mxnet as mx

GRADIENT = 49152.0

devices = [mx.cpu(0), mx.cpu(1)]
weight = mx.gluon.Parameter("weight", shape=(1,), dtype="float16")
weight.initialize(mx.init.Zero(), ctx=devices)
trainer = mx.gluon.Trainer([weight], "sgd", {"learning_rate": 0.125, "multi_precision": True})
with mx.autograd.record():
    losses = [weight.data(device) * GRADIENT for device in devices]
mx.autograd.backward(losses)
trainer.step(len(devices))
seen, due = float(weight.data(devices[0]).asscalar()), -0.125 * GRADIENT
print(f"the weight after one step on two gradients of {GRADIENT}: seen {seen}, due {due}")
sys.exit(int(seen != due))
