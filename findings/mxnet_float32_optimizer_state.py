"""RMSProp makes its state in float32 whatever the weight's type, so its first update of a float64 weight raises.

Seen in MXNet 1.9.1. Run: python mxnet_float32_optimizer_state.py   (exits 1 if the defect shows)
"""

import sys

import mxnet as mx

weight = mx.nd.ones(1, dtype="float64")
optimizer = mx.optimizer.create("rmsprop")
state = optimizer.create_state(0, weight)
try:
    optimizer.update(0, weight, mx.nd.ones(1, dtype="float64"), state)
except mx.MXNetError:
    sys.exit(f"the update raised, with a state of {state[0].dtype.__name__}")
print(f"the weight moved to {weight.asscalar()}")
