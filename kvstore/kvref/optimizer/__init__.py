"""Optimizers, with MXNet's names, defaults and formulas. They are immutable: all that changes is in a `State`."""

from kvref.optimizer.base import Optimizer, State, create, register
from kvref.optimizer.formulas import FTML, NAG, SGD, AdaGrad, Adam, Adamax, RMSProp, Test

__all__ = [
    "FTML",
    "NAG",
    "SGD",
    "AdaGrad",
    "Adam",
    "Adamax",
    "Optimizer",
    "RMSProp",
    "State",
    "Test",
    "create",
    "register",
]
