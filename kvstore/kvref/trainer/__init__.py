"""Data-parallel training steps over a kvstore."""

from kvref.trainer.steps import StepReport, Trainer

__all__ = ["StepReport", "Trainer"]
