"""Finds the config, and reads it as editors save it. Both `kvproof run` and `kvproof script` start here."""

import codecs
import os
import re
import tomllib
from pathlib import Path
from typing import Any

from kvproof.config import values
from kvproof.model.errors import UsageError

FORMAT = 1
DEFAULT_FILE = "kvproof.toml"
_MAX_BYTES = 4 << 20


def find_file(named: str | None) -> Path | None:
    """Return the config that is named, by itself or by its folder, else the current folder's, if it has one."""
    if named is not None:
        return Path(named, DEFAULT_FILE) if os.path.isdir(named) else Path(named)
    return Path(DEFAULT_FILE) if os.path.lexists(DEFAULT_FILE) else None


def read_format(value: object, place: str) -> None:
    if (found := values.whole_number(value, place, least=1)) > FORMAT:
        raise UsageError(f"{place}: this config has format {found}, and this kvproof reads up to {FORMAT}. Upgrade it.")


def read_section(path: Path, name: str) -> object:
    """Return one table of a config, or an empty one. Of the rest, only the format's number is read."""
    readers: dict[str, values.Reader] = {"format": read_format, name: values.table}
    own = {key: value for key, value in read_toml(path).items() if values.fold(key) in readers}
    return values.fields(own, f"{path}: ", readers).get(name, {})


def read_toml(path: Path) -> dict[str, Any]:
    """Return the file's tables. A byte order mark (UTF-8 or UTF-16) and any kind of line end are accepted."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise UsageError(f"{path}: a config may have {_MAX_BYTES >> 20} MiB at most")
        text = content.decode("utf-16" if content[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig")
        text = text.replace("\r\n", "\n").replace("\r", "\n")
        return tomllib.loads(text)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the config: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        # Spelled in ASCII, the line shows what an editor hides: a no-break space, or a curly quote.
        place = re.search(r"at line (\d+)", str(error))
        shown = ": " + ascii(text.split("\n")[int(place[1]) - 1][:200]) if place else ""
        raise UsageError(f"{path}: not valid TOML: {error}{shown}") from error
