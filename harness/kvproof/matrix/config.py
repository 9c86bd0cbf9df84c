"""Where tests/release, which stays as it was released, finds the config's reader."""

from kvproof.config.matrix import load_config

__all__ = ["load_config"]
