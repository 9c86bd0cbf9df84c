"""How stored documents are written and read: ASCII JSON with a format number, replaced atomically."""

import hashlib
import json
import os
import re
import uuid
from pathlib import Path
from typing import TypeVar

import msgspec

from kvproof.model.errors import UsageError

T = TypeVar("T")
DRAFT_FILE = re.compile(r"\.[0-9a-f]{32}\.tmp")  # what `write_atomically` leaves if it is killed


def _without_surrogates(value: object) -> object:
    """Spell out lone surrogates, which no UTF-8 encoder or strict JSON parser accepts."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-8", "backslashreplace").decode()
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_without_surrogates(item) for item in value]
    return value


def to_json(document: object, *, indent: int | None = None) -> str:
    """Return ASCII JSON for a struct, whatever its strings hold."""
    plain = msgspec.to_builtins(document)
    text = json.dumps(plain, indent=indent, allow_nan=False)
    return json.dumps(_without_surrogates(plain), indent=indent) if "\\ud" in text else text


def digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def is_below(folder: Path, name: str) -> bool:
    """Say whether `name` is that of a regular file below `folder`, with no link on the way to it."""
    parts = name.split("/")
    if {"", ".", ".."} & set(parts):
        return False
    steps = [folder.joinpath(*parts[:depth]) for depth in range(1, len(parts) + 1)]
    return os.path.isfile(steps[-1]) and not any(map(os.path.islink, steps))


def write_atomically(path: Path, content: str | bytes) -> None:
    """Replace `path` in one step, so that a reader sees the old content or the new, and never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class _Header(msgspec.Struct):
    format: int


def read_document(path: Path, shape: type[T], *, what: str, newest_format: int) -> T:
    """Read a stored document. Raises `UsageError` if it is missing, damaged or of a format that is not known yet."""
    try:
        content = path.read_bytes().removeprefix(b"\xef\xbb\xbf")
        found = msgspec.json.decode(content, type=_Header).format
        if found < 1:
            raise UsageError(f"{path}: not a {what}: there is no format {found}")
        if found > newest_format:
            raise UsageError(
                f"{path}: this {what} has format {found}, and this kvproof reads formats up to {newest_format}. "
                "Upgrade kvproof."
            )
        return msgspec.json.decode(content, type=shape)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the {what}: {error.strerror}") from error
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not a whole {what}: {error}") from error
