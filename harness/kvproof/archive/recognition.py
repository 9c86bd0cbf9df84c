"""Tells kvproof's files in a folder that has no manifest: an archive's entry, a copy, or one of release 1.0.

A record vouches for the evidence that it names, and for the reports beside it that bear its run's id. Release 1.0 kept
no digests, so a file of its own must also have the form in which it was written, from its first byte to its last.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from kvproof.model.record import RECORD_NAME, Result, RunRecord
from kvproof.model.scenario import ScenarioFile
from kvproof.model.scenario_json import parse_scenarios
from kvproof.model.storage import digest, is_below

# A run writes its reports just after its record, so one that is this much newer was edited.
_WRITTEN_WITHIN_S = 600


def _page(sign: str) -> str:
    return rf'<!doctype html>\n<html lang="en">\n(?>.*?{sign}).*</script>\n</body>\n</html>\n?'


_SUMMARY_PARAGRAPH = (
    r"(?:(?P<fence>```+)text\n.*?\n(?P=fence)"
    r"|(?:### |That was `|index.html has \d|\| )[^\n]*(?:\n\| [^\n]*)*"
    r"|- [^\n]*`(?:\n- [^\n]*`)*(?:\n- and [\d,]+ more)?"
    r"|What else changed:|There is no earlier run of this name to compare with\.|This summary is cut short[^\n]*)"
)
_BADGES = {
    ".json": r'\{"schemaVersion": 1, "label": "kvproof[^\n]*", "message": "[^\n]*", "color": "[0-9a-f]{6}"\}\n',
    ".svg": r'<svg xmlns="[^"]*" width="\d+" height="20" role="img" [^>]*><title>kvproof[^\n]*</text></svg>\n',
}
_REPORTS = {
    "junit.xml": r'<\?xml [^\n]*\n<testsuites (?>.*?<properties><property name="run" ).*</testsuites>\n',
    "ctrf.json": r'\{"reportFormat": "CTRF", [^{]*"results": \{"tool": \{"name": "kvproof"[^\n]*\}\n',
    "summary.md": rf"## \S+ kvproof[^\n]*\n\n[^\n]*Started `[^\n]*(?>\n\n{_SUMMARY_PARAGRAPH})*\n",
    "index.html": _page('<b class="brand">kvproof</b>'),
    **{f"badge{suffix}": form for suffix, form in _BADGES.items()},
}
_EVIDENCE_NAME = re.compile(r"(part-\d+/)*evidence/[^/]*-[0-9a-f]{8}\.json")


def recognise(folder: Path) -> dict[str, list[str]]:
    """Return the digests of kvproof's files by name. Evidence that was replaced is named too."""
    found = {name: [digest(text.encode())] for name, text in _site(folder)}
    if (record := _record(folder)) is not None:
        found |= {name: [digest(text.encode())] for name, text in _reports(folder, record)}
        for result in record.results:
            if result.evidence and result.evidence not in found:
                found[result.evidence] = _evidence_digests(folder, result)
    return found


def _text(folder: Path, name: str) -> str:
    """Return nothing for what kvproof cannot have written."""
    with suppress(OSError, UnicodeDecodeError):
        if is_below(folder, name):
            return (folder / name).read_bytes().decode()
    return ""


def _is_as_written(text: str, *, indent: int | None) -> bool:
    return json.dumps(json.loads(text), indent=indent) + "\n" == text


def _record(folder: Path) -> RunRecord | None:
    with suppress(msgspec.DecodeError, RecursionError):
        record = msgspec.json.decode(text := _text(folder, RECORD_NAME), type=RunRecord)
        if text.startswith('{"format": 1, ') and _is_as_written(text, indent=None):
            return record
    return None


def _scenario(text: str) -> ScenarioFile | None:
    with suppress(msgspec.DecodeError, RecursionError):
        file = parse_scenarios(text, ScenarioFile)
        if _is_as_written(text, indent=None) or _is_as_written(text, indent=1):
            return file
    return None


def _evidence_digests(folder: Path, result: Result) -> list[str]:
    if result.evidence_sha256:
        return [result.evidence_sha256]
    file = _scenario(text := _text(folder, result.evidence))
    is_its_own = file is not None and (file.kvstore, file.check) == (result.kvstore, result.check)
    return [digest(text.encode())] if is_its_own else []


def _reports(folder: Path, record: RunRecord) -> Iterator[tuple[str, str]]:
    yield RECORD_NAME, _text(folder, RECORD_NAME)
    latest = (folder / RECORD_NAME).stat().st_mtime + _WRITTEN_WITHIN_S
    for name, form in _REPORTS.items():
        text = _text(folder, name)
        is_of_this_run = name.startswith("badge") or record.run.id in text
        if is_of_this_run and re.fullmatch(form, text, re.DOTALL) and (folder / name).stat().st_mtime <= latest:
            yield name, text


def _site(folder: Path) -> Iterator[tuple[str, str]]:
    """Give the files of a dashboard, or of one run's folder in it."""
    front = _text(folder, "index.html")
    if re.fullmatch(_page("<title>kvproof dashboard</title>"), front, re.DOTALL):
        yield "index.html", front
    elif folder.parent.name == "run" and re.fullmatch(_page("← kvproof dashboard</a>"), front, re.DOTALL):
        yield "index.html", front
        for name in (file.relative_to(folder).as_posix() for file in folder.rglob("*.json")):
            if _EVIDENCE_NAME.fullmatch(name) and _scenario(text := _text(folder, name)):
                yield name, text
    for page in folder.glob("history/*.html"):
        if re.fullmatch(_page("<title>kvproof history: "), text := _text(folder, f"history/{page.name}"), re.DOTALL):
            yield f"history/{page.name}", text
            for suffix, form in _BADGES.items():
                if re.fullmatch(form, text := _text(folder, name := f"badge/{page.stem}{suffix}")):
                    yield name, text
