"""With `grad_req="add"`, a gradient that comes through `astype` replaces the accumulated one. `cast` adds it.

Seen in MXNet 1.5.1 and 1.9.1. Run: python mxnet_astype_drops_accumulation.py   (exits 1 if the defect shows)
"""

import sys

import mxnet as mx


def after_two_passes(convert):
    weight = mx.nd.ones(1)
    weight.attach_grad("add")
    for _ in range(2):
        with mx.autograd.record():
            loss = 3 * convert(weight)
        loss.backward()
    return weight.grad.asscalar()


cast = after_two_passes(lambda weight: mx.nd.cast(weight, dtype="float32"))
astype = after_two_passes(lambda weight: weight.astype("float32"))
print(f"seen {cast} through cast and {astype} through astype, due 6.0")
sys.exit(int(astype != 6))
