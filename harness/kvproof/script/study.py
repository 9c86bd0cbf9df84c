"""Where tests/release, which stays as it was released, finds the checks of a script."""

from kvproof.script.verdicts import JUDGES

__all__ = ["JUDGES"]
