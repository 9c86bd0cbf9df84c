"""Renders the templates. Every value is made printable and then escaped, unless it is markup of our own."""

import base64
import hashlib
from functools import cache, lru_cache
from importlib.resources import files
from urllib.parse import quote

import jinja2
from markupsafe import Markup, escape

from kvproof.report import passes, plot, summary, text, triage_text

# A verdict always has a sign or a word beside its colour.
SIGNS = {"pass": "✓", "fail": "✗", "error": "?", "warn": "!", "known": "◆", "skip": "\N{EN DASH}", "none": "·"}


_printable = lru_cache(maxsize=8192)(text.printable)  # a dashboard's pages repeat the same names


def _shown(value: object) -> object:
    return _printable(value) if type(value) is str else value


def _asset(name: str) -> str:
    return (files("kvproof.report") / "templates" / name).read_text(encoding="utf-8")


@lru_cache(maxsize=65536)
def anchor(*parts: str) -> str:
    """Return an element id for any text."""
    return "a" + hashlib.sha256("\n".join(parts).encode(errors="backslashreplace")).hexdigest()[:10]


@lru_cache(maxsize=8192)
def _foldable(name: str) -> Markup:
    """Let a narrow screen break an id between its parts."""
    return Markup(str(escape(_printable(name))).replace("/", "/<wbr>"))


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        finalize=_shown,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    script = _asset("page.js")
    environment.globals.update(
        style=Markup(_asset("page.css")),
        script=Markup(script),
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        signs=SIGNS,
        anchor=anchor,
        triage_text=triage_text,
        passes=passes,
        summary=summary,
        actual_against_expected=plot.actual_against_expected,
    )
    environment.filters.update(clipped=text.clipped, counted=text.counted, duration=text.duration, minute=text.minute)
    environment.filters.update(foldable=_foldable, quote=quote)
    return environment


def render(template: str, **values: object) -> str:
    return _environment().get_template(template).render(values)
