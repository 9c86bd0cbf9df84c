"""The container: a safetensors file whose metadata holds a format number, a JSON header and a checksum."""

import contextlib
import os
import uuid
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvref import dtypes
from kvref.errors import ArgumentError, CheckpointError

FORMAT = 1
HEADER_MAX_BYTES = 2**25  # safetensors takes 100 MB, in which the header is escaped once more.
Tensors = Mapping[str, NDArray[Any]]
_STORED_TYPES = ("F16", "BF16", "F32", "F64", "I8", "U8", "I32", "I64")


def checked_path(fname: object) -> Path:
    if not isinstance(fname, str | os.PathLike) or "\0" in str(fname) or not Path(fname).name:
        raise ArgumentError(f"A checkpoint needs the path of a file, not {fname!r:.80}.")
    return Path(fname)


def _checksum(header: str, tensors: Tensors) -> str:
    checksum = zlib.crc32(header.encode())
    for name in sorted(tensors):
        tensor = tensors[name]
        checksum = zlib.crc32(f"{name} {tensor.dtype.name} {tensor.shape}".encode(), checksum)
        checksum = zlib.crc32(tensor.reshape(-1).view(np.uint8).data, checksum)
    return f"{checksum:08x}"


def write(path: Path, header: str, tensors: Tensors) -> None:
    """Write contiguous tensors. Whatever happens, `path` holds the old file or the new one, whole."""
    import safetensors.numpy

    if len(header) > HEADER_MAX_BYTES:
        raise ArgumentError(f"The keys and extra take {len(header)} bytes of JSON; the limit is {HEADER_MAX_BYTES}.")
    metadata = {"kvref_format": str(FORMAT), "header": header, "crc32": _checksum(header, tensors)}
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".{target.name[:50]}.{uuid.uuid4().hex}.part")
    try:
        if target.exists() and not target.is_file():
            raise CheckpointError(f"Cannot write the checkpoint {path}: it is not a regular file.")
        draft.touch(exist_ok=False)
        mode = (target if target.exists() else draft).stat().st_mode
        safetensors.numpy.save_file(dict(tensors), draft, metadata)
        _flush(draft)
        draft.chmod(mode)  # safetensors leaves a file that only its owner can read.
        draft.replace(target)
        with contextlib.suppress(OSError):  # Not every file system can flush a directory.
            _flush(target.parent)
    except (OSError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"Cannot write the checkpoint {path}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def read(path: Path) -> tuple[str, Tensors, str]:
    """Give the header, the tensors and their checksum, or raise `CheckpointError`."""
    import safetensors

    try:
        if not path.is_file():
            raise CheckpointError("there is no such file")
        with safetensors.safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            _require_our_format(metadata.get("kvref_format"))
            tensors = {name: _tensor(file, name) for name in file.keys()}  # noqa: SIM118
    except (OSError, ValueError, safetensors.SafetensorError) as error:
        raise CheckpointError(f"it is not a readable safetensors file ({error!s:.200})") from error
    header = metadata.get("header", "")
    if metadata.get("crc32") != _checksum(header, tensors):
        raise CheckpointError("it is damaged: its checksum does not match its contents")
    return header, tensors, metadata["crc32"]


def _require_our_format(stated: str | None) -> None:
    if stated is None:
        raise CheckpointError("it was not written by kvref")
    if stated != str(FORMAT):
        raise CheckpointError(f"it has format {stated!r:.20}, and this kvref reads format {FORMAT}")


def _tensor(file: Any, name: str) -> NDArray[Any]:
    stored_type = file.get_slice(name).get_dtype()
    if stored_type not in _STORED_TYPES:
        raise CheckpointError(f"it holds a tensor of type {stored_type}")
    if stored_type == "BF16":
        dtypes.named("bfloat16")  # Until ml_dtypes is imported, numpy does not know the name.
    tensor: NDArray[Any] = file.get_tensor(name)
    return tensor
