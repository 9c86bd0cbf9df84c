"""Under ZeRO 1, a pipeline hangs if its stages have different numbers of parameter groups that are not empty.

Seen in DeepSpeed 0.20.3, which sums each group's norm over the stages. With equal numbers it is right.
Run: python deepspeed_uneven_groups_hang.py   (exits 1 if it shows)
"""

import sys
import threading

import torch
from deepspeed_job import Gain, deepspeed, engine_for
from library_job import on_ranks

DEADLINE_S = 20


def finishes(groups_by_stage):
    layers = [Gain() for _ in range(4)]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=lambda outputs, _: outputs.sum())
    own, count = list(model.parameters()), groups_by_stage[model.stage_id]
    optimizer = torch.optim.SGD([{"params": own[number::count]} for number in range(count)], lr=1.0)
    engine, done = engine_for(model, zero={"stage": 1}, optimizer=optimizer), threading.Event()

    def train():
        engine.train_batch(iter([(torch.ones(4), torch.ones(4))]))
        done.set()

    threading.Thread(target=train, daemon=True).start()
    return done.wait(DEADLINE_S)


def work():
    deepspeed.init_distributed("gloo")
    return finishes((2, 2)), finishes((1, 2))


equal, unequal = on_ranks(work)
print(f"finished with equal numbers of groups: {equal}; with unequal: {unequal}; due: True")
sys.exit(int(equal and not unequal))
