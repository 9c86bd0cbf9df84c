"""What NVIDIA's driver says of this process. Nothing here loads or starts CUDA, or imports numpy."""

from __future__ import annotations

import ctypes
import os
import uuid

CPU = "cpu"  # in place of a card's name
_SUCCESS = 0
_COMPUTE_MODE, _EXCLUSIVE_PROCESS = 20, 3  # an attribute of a device, and one of its values


def _started() -> tuple[ctypes.CDLL | None, int]:
    """Return the driver's library and its count of cards, if this process has initialised it."""
    try:
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return None, 0
    count = ctypes.c_int()
    return (library, count.value) if library.cuDeviceGetCount(ctypes.byref(count)) == _SUCCESS else (None, 0)


def is_started() -> bool:
    """Say whether CUDA has been initialised here, after which no forked child can use it."""
    return _started()[0] is not None


def cards_in_use() -> list[int]:
    """Return the cards on which this process has a context, as it must to hold memory there."""
    (library, count), used = _started(), []
    for ordinal in range(count):
        assert library is not None
        device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        library.cuDeviceGet(ctypes.byref(device), ordinal)
        library.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            used.append(ordinal)
    return used


def is_exclusive() -> bool:
    """Say whether a card here serves one process at a time. It is known only once CUDA has been initialised."""
    library, count = _started()
    device, mode = ctypes.c_int(), ctypes.c_int()
    for ordinal in range(count):
        assert library is not None
        library.cuDeviceGet(ctypes.byref(device), ordinal)
        library.cuDeviceGetAttribute(ctypes.byref(mode), _COMPUTE_MODE, device)
        if mode.value == _EXCLUSIVE_PROCESS:
            return True
    return False


def listed(visible: str) -> list[str]:
    """Return the cards that a value of `CUDA_VISIBLE_DEVICES` names. As for CUDA, an invalid entry ends the list."""
    names = []
    for name in map(str.strip, visible.split(",")):
        if not (name.isdecimal() or name.startswith(("GPU-", "MIG-"))):
            break
        names.append(name)
    return names


def name_of(ordinal: int) -> str:
    """Return what `CUDA_VISIBLE_DEVICES` calls a card that this process knows by its ordinal."""
    names = listed(os.environ.get("CUDA_VISIBLE_DEVICES", ""))
    return names[ordinal] if ordinal < len(names) else str(ordinal)


def identity_of(ordinal: int) -> str:
    """Return a card's UUID, or else its name. Slurm may hide a task's other cards, and then calls each task's own 0."""
    library, device, content = _started()[0], ctypes.c_int(), ctypes.create_string_buffer(16)
    if library is None or not hasattr(library, "cuDeviceGetUuid_v2"):  # the first version takes MIG's parts for one
        return name_of(ordinal)
    failed = library.cuDeviceGet(ctypes.byref(device), ordinal) or library.cuDeviceGetUuid_v2(content, device)
    return name_of(ordinal) if failed else f"GPU-{uuid.UUID(bytes=content.raw)}"
