"""Where tests/release, which stays as it was released, finds the matrix's checks."""

from kvproof.checks.registry import all_checks

__all__ = ["all_checks"]
