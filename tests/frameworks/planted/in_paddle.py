"""Bugs planted inside Paddle. The file that `FAULT_CHOICE` names holds the name of the one to plant, or nothing."""

import os
import pathlib

import paddle
from paddle.distributed import fleet, parallel
from paddle.distributed.fleet.base import topology


def fleet_builds_its_groups_again():
    init = fleet.init

    def forgetful(*args, **options):
        topology._HYBRID_PARALLEL_GROUP = None
        return init(*args, **options)

    fleet.init = forgetful


def strategy_keeps_its_own_default():
    init = fleet.DistributedStrategy.__init__

    def drifted(self):
        init(self)
        self.last_comm_group_size_MB = 8.0

    fleet.DistributedStrategy.__init__ = drifted


def no_first_broadcast():
    parallel.sync_params_buffers = lambda *args, **options: None


def gradients_stay_local():
    paddle.DataParallel.forward = lambda self, *inputs: self._layers(*inputs)


def sampler_serves_every_rank_the_same():
    serve = paddle.io.DistributedBatchSampler.__iter__

    def as_the_first_rank(self):
        self.local_rank = 0
        return serve(self)

    paddle.io.DistributedBatchSampler.__iter__ = as_the_first_rank


def plant():
    chosen = pathlib.Path(os.environ["FAULT_CHOICE"]).read_text()
    if chosen:
        globals()[chosen]()
