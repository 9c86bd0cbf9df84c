"""The reference kvstore and trainer: MXNet's model and method names, without its defects."""

from kvref import errors, lr_scheduler, optimizer
from kvref.arrays import Array, array, to_numpy
from kvref.errors import KVRefError
from kvref.factory import create, init, shutdown
from kvref.parameter import Parameter
from kvref.placement import Device, device_mode, devices
from kvref.sampler import ShardSampler
from kvref.settings import Settings
from kvref.sparse import RowSparse
from kvref.store import KVStore
from kvref.trainer import StepReport, Trainer

__all__ = [
    "Array",
    "Device",
    "KVRefError",
    "KVStore",
    "Parameter",
    "RowSparse",
    "Settings",
    "ShardSampler",
    "StepReport",
    "Trainer",
    "array",
    "create",
    "device_mode",
    "devices",
    "errors",
    "init",
    "lr_scheduler",
    "optimizer",
    "shutdown",
    "to_numpy",
]
