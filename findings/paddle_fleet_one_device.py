"""On one device, `fleet.distributed_model` raises a bare AssertionError for any layer but a `PipelineLayer`.

Seen in paddlepaddle 3.3.1, not in 3.2.2. Run: python paddle_fleet_one_device.py   (exits 1 if the defect shows)
One process opens no socket.
"""

import sys
import traceback

import paddle
from paddle.distributed import fleet

fleet.init(is_collective=True)
try:
    fleet.distributed_model(paddle.nn.Linear(1, 1))
except AssertionError as error:
    print(f"seen: {error!r} at `{traceback.extract_tb(error.__traceback__)[-1].line}`; due: a model to train")
    sys.exit(1)
print("seen, as due: a model to train")
