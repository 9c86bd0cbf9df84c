"""Imports DeepSpeed so that it takes the CPU, builds no operator, and writes nothing in the user's home."""

from __future__ import annotations

import importlib
import os
import tempfile
from typing import Any


def _imported() -> Any:
    os.environ["DS_ACCELERATOR"] = "cpu"
    os.environ["TRITON_CACHE_DIR"] = tempfile.gettempdir()  # the target's scratch folder
    library = importlib.import_module("deepspeed")
    library.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}  # so collectives go through gloo
    # DeepSpeed takes float16 only where the processor has instructions for it. torch computes in it on all of them.
    library.get_accelerator().is_fp16_supported = lambda: True
    return library


deepspeed = _imported()
