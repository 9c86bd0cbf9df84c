"""Each export, read by a parser that its consumers use."""

import json
import re
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import cmarkgfm
import jsonschema
import junitparser
import pytest

from kvproof.model.record import FaultOutcome, Series, exit_status, load_record
from kvproof.report import publish
from kvproof.report.exports import badge, junit, markdown

CTRF_SCHEMA = json.loads((Path(__file__).parent / "data" / "ctrf-schema-0.0.json").read_text())
MARKUP = "<script>window.hit=1</script>"


class Rendered(HTMLParser):
    """What GitHub's own Markdown parser makes of a text, raw HTML included."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(cmarkgfm.github_flavored_markdown_to_html(text, cmarkgfm.Options.CMARK_OPT_UNSAFE))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


def cases(xml):
    return [case for suite in junitparser.JUnitXml.fromstring(xml.encode()) for case in suite]


def test_junit_has_one_case_for_each_cell_with_one_outcome(mixed, mixed_out):
    report = junitparser.JUnitXml.fromfile(str(mixed_out / "junit.xml"))
    found = [case for suite in report for case in suite]
    assert [case.name for case in found] == [result.id for result in mixed.results]
    outcomes = [[type(outcome).__name__ for outcome in case.result] for case in found]
    assert outcomes == [[], ["Failure"], ["Failure"], ["Error"], [], ["Skipped"], ["Skipped"], []]
    assert [(suite.name, suite.tests, suite.failures, suite.errors, suite.skipped) for suite in report] == [
        ("reference", 5, 2, 1, 0),
        ("torch", 3, 0, 0, 2),
    ]
    failure = found[1]
    assert (failure.classname, failure.time, failure.result[0].type) == ("reference.local-d4-w1", 1.25, "update-count")
    assert "actual: 12 updates\nexpected: 3 updates" in failure.result[0].text
    assert failure.result[0].text.endswith(mixed.results[1].replay)
    assert found[5].result[0].message == "known failure: Adam under Join"
    assert "2 samples repeat" in found[7].system_out


def test_junit_names_stay_unique(result_of, record_of):
    xml = junit.render(record_of([result_of("a.b"), result_of("a.b\x1b[0m", "fail")]))
    assert len({case.name for case in cases(xml)}) == 2


def test_ctrf_meets_its_schema(mixed, mixed_out):
    report = json.loads((mixed_out / "ctrf.json").read_text())
    jsonschema.validate(report, CTRF_SCHEMA)
    counts = {"tests": 8, "passed": 3, "failed": 3, "skipped": 1, "pending": 0, "other": 1}
    assert report["results"]["summary"] == {**counts, "start": 1735696800000, "stop": 1735696800000}
    tests = report["results"]["tests"]
    assert [test["rawStatus"] for test in tests] == [result.verdict for result in mixed.results]
    assert (tests[2]["duration"], tests[2]["flaky"], tests[2]["parameters"]["device_mode"]) == (1250, True, "simulated")


def test_the_markdown_summary_has_the_verdict_the_grids_and_the_diagnosis(mixed, mixed_out):
    page = Rendered((mixed_out / "summary.md").read_text())
    assert "FAIL, 2 of 8 cells failed" in page.text.splitlines()[0]
    assert page.tags.count("table") == 2
    for words in ("device mode: gpu", "4 x expected", mixed.results[1].replay, "no second entry point", "second epoch"):
        assert words in page.text


@pytest.mark.parametrize(
    ("verdicts", "run", "message", "colour"),
    [
        ("pass pass skip", {}, "2 pass", "1a7f37"),
        ("pass known", {}, "1 pass, 1 known", "1a7f37"),
        ("pass warn", {}, "1 warn", "9a6700"),
        ("pass fail error", {}, "1 fail", "cf222e"),
        ("pass error", {}, "1 error", "8250df"),
        ("skip", {}, "no cell was judged", "8250df"),
        ("", {}, "no cell was judged", "8250df"),
        ("pass", {"selection": "--devices 1", "fault": "x"}, "1 pass, planted fault, partial", "1a7f37"),
        ("pass", {"faults": [FaultOutcome(name="x", caught_by=[])]}, "1 of 1 planted fault not caught", "cf222e"),
    ],
)
def test_the_badge_is_green_only_for_a_run_that_passed(result_of, record_of, verdicts, run, message, colour):
    record = record_of((result_of(f"a.n{n}", verdict) for n, verdict in enumerate(verdicts.split())), **run)
    endpoint = json.loads(badge.render_endpoint(record, None))
    assert endpoint == {"schemaVersion": 1, "label": "kvproof", "message": message, "color": colour}
    assert colour != "1a7f37" or exit_status(verdicts.split()) == 0


def test_a_run_that_lost_cells_is_not_plainly_green(tmp_path, result_of, record_of):
    publish(record_of([result_of("a.b"), result_of("a.c")]), tmp_path, archive=tmp_path / "archive")
    publish(record_of([result_of("a.b")], night=2), tmp_path, archive=tmp_path / "archive")
    endpoint = json.loads((tmp_path / "badge.json").read_text())
    assert (endpoint["message"], endpoint["color"]) == ("1 pass, 1 gone", "9a6700")
    assert "WARN, nothing failed, but 1 cell is gone" in (tmp_path / "summary.md").read_text()


@pytest.mark.parametrize("name", ["index.html", "junit.xml", "ctrf.json", "summary.md", "badge.json", "badge.svg"])
def test_no_file_holds_a_control_character_or_a_lone_surrogate(hostile_out, name):
    text = (hostile_out / name).read_bytes().decode()
    if name.endswith(".json"):
        text = json.dumps(json.loads(text), ensure_ascii=False)
        assert not re.search(r"(?<!\\)\\u00", text)
    assert "HOSTILE" in text
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\ud800-\udfff\uffff]", text)


def test_hostile_text_stays_text_in_junit_ctrf_and_the_badge(hostile_out):
    found = cases((hostile_out / "junit.xml").read_text())
    assert len(found) == 6
    assert MARKUP in found[0].name
    assert "\\x00\\x08\\r\\x9b\\u202e\\ud800\\uffff[bold]é😀" in found[0].result[0].text
    jsonschema.validate(json.loads((hostile_out / "ctrf.json").read_text()), CTRF_SCHEMA)
    drawn = {element.tag.rpartition("}")[2] for element in ElementTree.parse(hostile_out / "badge.svg").iter()}
    assert drawn == {"svg", "title", "rect", "text"}


def test_hostile_text_stays_text_in_markdown(hostile_out):
    page = Rendered((hostile_out / "summary.md").read_text())
    ours = {"h2", "h3", "p", "ul", "li", "strong", "code", "pre", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(page.tags) == ours
    assert page.tags.count("td") == 4
    assert MARKUP in page.text


@pytest.mark.parametrize("name", ["a|b", "a\\|*b*", "a\\\\|*b*", "`a`|``", "a\\"])
def test_a_kvstore_s_name_cannot_leave_its_table_cell(result_of, record_of, name):
    page = Rendered(markdown.render(record_of([result_of("a.b", kvstore=name)]), None))
    assert f"\n{name}\n✅ 1 pass\n" in page.text


def test_exports_of_a_huge_run_stay_within_their_consumers_limits(huge):
    xml = junit.render(huge)
    assert len(xml.encode()) < 30e6
    assert len(cases(xml)) == 10_000
    assert len(markdown.render(huge, None).encode()) <= markdown.MAX_BYTES


def test_a_summary_that_is_cut_short_says_so(result_of, record_of):
    text = markdown.render(record_of(result_of("a.b", target=f"{'x' * 500}{n}") for n in range(1000)), None)
    assert len(text.encode()) <= markdown.MAX_BYTES
    assert "cut short" in text


def test_a_non_finite_value_in_a_series_does_not_cost_the_record(tmp_path, result_of, record_of):
    series = Series("weight", [1, 2, 3], [1.0, float("inf"), float("nan")], [1.0, 2.0, 3.0])
    publish(record_of([result_of("a.b", "fail", series=series)]), tmp_path)
    assert load_record(tmp_path).results[0].series.seen == [1.0, None, None]
