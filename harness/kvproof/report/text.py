"""Makes text from targets and configs fit to show. Each format then adds its own escaping."""

import re
from datetime import datetime

_COLOUR_CODE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
# Control characters but tab and newline, marks that reorder or break lines, and code points that XML forbids.
_UNPRINTABLE = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """Drop ANSI colour codes, and spell out whatever else a terminal, an XML parser or an encoder would act on."""
    if text.isprintable():
        return text
    plain = _COLOUR_CODE.sub("", text).replace("\r\n", "\n")
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), plain)


def clipped(text: str, limit: int) -> str:
    """Return printable text of about `limit` characters at most. The middle goes: a traceback ends with its cause."""
    text = printable(text)
    if len(text) <= limit:
        return text
    return f"{text[: limit // 2]} [{len(text) - limit // 2 * 2:,} characters left out] {text[-(limit // 2) :]}"


def one_line(text: str, limit: int = 300) -> str:
    return clipped(re.sub(r"\s*\n\s*", " ", printable(text).strip()), limit)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    if seconds < 10:
        return f"{seconds:.2g} s"
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def minute(moment: datetime) -> str:
    return f"{moment:%Y-%m-%d %H:%M} UTC"
