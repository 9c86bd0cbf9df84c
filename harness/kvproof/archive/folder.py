"""A folder in which kvproof replaces and deletes only what it wrote.

The folder's manifest has the SHA-256 of each file that kvproof wrote there. A file is kvproof's only while it is a
regular file with that content, reached through no link below the folder. Everything else is somebody else's, one of
kvproof's files that was edited included. A digest is entered before its file is written and dropped after the file is
gone, so the manifest holds wherever a writer is killed. A file is replaced by a rename, which its hard links survive.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path, PurePosixPath

from msgspec import Struct

from kvproof.archive.recognition import recognise
from kvproof.model.errors import UsageError
from kvproof.model.storage import digest, is_below, read_document, to_json, write_atomically

MANIFEST = ".kvproof-manifest"
_FORMAT = 1
_MOST_NAMED = 20

_Digests = dict[str, list[str]]  # a file that is being replaced has two


class _Manifest(Struct, forbid_unknown_fields=True):
    format: int
    written_by_kvproof: _Digests


def refuse(obstacles: Iterable[str], advice: str) -> None:
    """Raise `UsageError` if there is any obstacle, and name them."""
    if found := list(dict.fromkeys(obstacles)):
        rest = [f"and {len(found) - _MOST_NAMED} more"] if found[_MOST_NAMED:] else []
        heading = f"these are in the way, and only kvproof's own files are replaced or deleted. {advice}"
        raise UsageError("\n  ".join([heading, *found[:_MOST_NAMED], *rest]))


def require_writable(folder: Path, flag: str) -> None:
    """Raise `UsageError` unless files can be made in `folder`, which need not exist. Nothing is changed."""
    nearest = next(path for path in (folder, *folder.parents) if os.path.lexists(path))
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise UsageError(f"{flag}: cannot write in {folder}: {nearest}: {error.strerror}") from error


def _kind(path: Path) -> str:
    if path.is_symlink():
        return "a link"
    return "a folder" if path.is_dir() else "a file" if path.is_file() else "a special file"


class Folder:
    """Names are relative, with "/" between their parts. The folder need not exist. Methods may raise `OSError`."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def listed(self) -> list[str]:
        """Return the names under which kvproof wrote, whatever is there now."""
        return list(self._digests())

    def others(self) -> list[str]:
        """Return the names of all below the folder that is not kvproof's, empty folders included."""
        digests = self._digests()
        own = {name for name, known in digests.items() if self._digest(name) in known}
        own |= {MANIFEST} if self._manifest() is not None else set()
        folders = {str(parent) for name in digests for parent in PurePosixPath(name).parents}
        found, pending = [], [self.path] if self.path.is_dir() else []
        while pending:
            for path in sorted(pending.pop().iterdir()):
                name = path.relative_to(self.path).as_posix()
                if name in folders and _kind(path) == "a folder":
                    pending.append(path)
                elif name not in own:
                    found.append(name)
        return found

    def obstacles(self, names: Iterable[str]) -> list[str]:
        """Describe what stands in the way of writing these files. A name that ends with "/" asks for a folder."""
        digests = self._digests()
        found = [self._obstacle(name, digests) for name in names]
        if self._manifest() is None:
            found.append(self._obstacle(MANIFEST, {}))
        return list(filter(None, found))

    def write(self, files: Mapping[str, str | bytes]) -> None:
        """Write all the files, or raise `UsageError` and write none. One that has its content already is left."""
        with self._locked():
            self._write(files)

    def add(self, files: Iterable[tuple[str, bytes]]) -> list[str]:
        """Write new files, and return their names. A name that is taken gets a number."""
        with self._locked():
            named: dict[str, bytes] = {}
            for wanted, content in files:
                stem, suffix = os.path.splitext(wanted)
                names = (wanted if number == 1 else f"{stem}-{number}{suffix}" for number in count(1))
                named[next(n for n in names if n not in named and not os.path.lexists(self.path / n))] = content
            self._write(named)
        return list(named)

    def remove(self, names: Iterable[str]) -> None:
        """Remove, in this order, those of the files that are kvproof's, and the folders that this leaves empty."""
        if not self.path.is_dir():
            return
        with self._locked():
            digests = self._digests()
            own = [name for name in dict.fromkeys(names) if self._digest(name) in digests.get(name, ())]
            if own:
                self._save(digests)  # without a manifest, some files are known only by those that go before them
            for name in own:
                (self.path / name).unlink()
                with suppress(OSError):
                    for parent in PurePosixPath(name).parents[:-1]:
                        (self.path / parent).rmdir()
            self._save({name: known for name, known in digests.items() if os.path.lexists(self.path / name)})

    def _write(self, files: Mapping[str, str | bytes]) -> None:
        contents = {name: text.encode() if isinstance(text, str) else text for name, text in files.items()}
        new = {name: [own] for name, content in contents.items() if self._digest(name) != (own := digest(content))}
        refuse(self.obstacles(new), "Move them, or name another folder.")
        digests = self._digests()
        self._save(digests | {name: digests.get(name, []) + own for name, own in new.items()})
        for name in new:
            write_atomically(self.path / name, contents[name])
        self._save(digests | new)

    def _obstacle(self, name: str, digests: _Digests) -> str:
        *folders, file = name.split("/")
        path = self.path
        for folder in folders:
            path /= folder
            if os.path.lexists(path) and _kind(path) != "a folder":
                return f"{path}: {_kind(path)}, where kvproof needs a folder"
        path /= file
        if not file or not os.path.lexists(path) or self._digest(name) in digests.get(name, ()):
            return ""
        if name in digests and _kind(path) == "a file":
            return f"{path}: changed since kvproof wrote it"
        return f"{path}: {_kind(path)} that kvproof did not write"

    def _digest(self, name: str) -> str | None:
        """Return None for all but a regular file that can be read, and that is reached through no link."""
        with suppress(OSError):
            if is_below(self.path, name):
                return digest((self.path / name).read_bytes())
        return None

    def _manifest(self) -> _Digests | None:
        with suppress(UsageError):
            if is_below(self.path, MANIFEST):
                file = self.path / MANIFEST
                return read_document(file, _Manifest, what="manifest", newest_format=_FORMAT).written_by_kvproof
        return None

    def _digests(self) -> _Digests:
        listed = self._manifest()
        return recognise(self.path) if listed is None else listed

    def _save(self, digests: _Digests) -> None:
        saved, file = self._manifest(), self.path / MANIFEST
        if digests == saved or (saved is None and os.path.lexists(file)):
            return
        if digests:
            write_atomically(file, to_json(_Manifest(_FORMAT, digests), indent=1) + "\n")
        else:
            file.unlink(missing_ok=True)

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Keep two commands from losing each other's entries in the manifest."""
        self.path.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            with suppress(OSError):  # NFS locks no folder. A lost entry makes a file somebody else's, which is safe.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)
