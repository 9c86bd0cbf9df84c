"""The badge, as a shields.io endpoint and as a picture for projects that shields.io cannot reach."""

import json
from html import escape

from kvproof.archive.triage import Triage
from kvproof.model.record import RunRecord
from kvproof.report import summary
from kvproof.report.text import one_line

_COLOURS = {"pass": "1a7f37", "warn": "9a6700", "fail": "cf222e", "error": "8250df"}
_CHARACTER_WIDTH_PX = 6.6
_MARGIN_PX = 6


def _content(record: RunRecord, triage: Triage | None) -> tuple[str, str, str]:
    top = summary.headline(record, triage)
    counts = top.tally.counts
    shown = "pass" if top.verdict == "warn" and "warn" not in counts else top.verdict
    words = [f"{counts[shown]} {shown}" if shown in counts else top.sentence]
    if "known" in counts:
        words.append(f"{counts['known']} known")
    if triage and triage.lost:
        words.append(f"{triage.lost} gone")
    if record.run.fault:
        words.append("planted fault")
    if record.run.selection or record.run.shard:
        words.append("partial")
    return one_line(f"kvproof {record.run.name}", 60), ", ".join(words), _COLOURS[top.verdict]


def render_endpoint(record: RunRecord, triage: Triage | None) -> str:
    label, message, colour = _content(record, triage)
    return json.dumps({"schemaVersion": 1, "label": label, "message": message, "color": colour}) + "\n"


def render_picture(record: RunRecord, triage: Triage | None) -> str:
    label, message, colour = _content(record, triage)
    left, boxes = 0, []
    for text, fill in ((label, "555"), (message, colour)):
        length = round(len(text) * _CHARACTER_WIDTH_PX)
        boxes.append(
            f'<rect x="{left}" width="{length + 2 * _MARGIN_PX}" height="20" fill="#{fill}"/>'
            f'<text x="{left + _MARGIN_PX}" y="14" fill="#fff" textLength="{length}">{escape(text)}</text>'
        )
        left += length + 2 * _MARGIN_PX
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{left}" height="20" role="img" font-size="11" '
        f'font-family="monospace"><title>{escape(label)}: {escape(message)}</title>{"".join(boxes)}</svg>\n'
    )
