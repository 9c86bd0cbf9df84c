"""Every report says what a pass compared, and with which arguments a script ran."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kvproof.model.passing import Pass, conclude
from kvproof.model.record import Environment, TargetEnvironment
from kvproof.report import passes, publish, terminal
from kvproof.script.terminal import describe

ARGUMENTS = "--hook 'a b'"


@pytest.fixture
def script(result_of, record_of):
    found = {
        "replicas.drift": Pass({"weights": 1200, "buffers": 0}),
        "equivalence.gradient": Pass({"gradients": 24, "weights": 4}, summary="6 steps agree with one device"),
    }
    results = [conclude(result_of(check, target="t.py", kvstore="script"), own) for check, own in found.items()]
    return record_of(results, arguments=ARGUMENTS)


def test_a_script_s_page_shows_what_each_check_covered(visit, script, tmp_path):
    publish(script, tmp_path)
    text = visit(tmp_path / "index.html", java_script_enabled=False).inner_text("main")
    assert "replicas.drift compared weights: 1200; no buffers were seen\n" in text
    assert "gradient 6 steps agree with one device (compared gradients: 24, weights: 4)\n" in text
    assert f"The arguments of t.py: {ARGUMENTS}" in text


def test_the_exports_say_what_was_compared(script, tmp_path):
    publish(script, tmp_path)
    junit = ElementTree.parse(tmp_path / "junit.xml")
    assert junit.findtext(".//system-out") == "pass: compared weights: 1200; no buffers were seen"
    assert junit.find(".//property[@name='arguments']").get("value") == ARGUMENTS
    test = json.loads((tmp_path / "ctrf.json").read_text())["results"]["tests"][1]
    assert (test["extra"]["compared"], test["parameters"]["arguments"]) == ({"gradients": 24, "weights": 4}, ARGUMENTS)
    for words in ("weights: 1,204, gradients: 24", "6 steps agree", ARGUMENTS):
        assert words in (tmp_path / "summary.md").read_text()


def test_the_terminal_says_what_was_compared(script, capsys):
    terminal.print_summary(script, Path("out"))
    text = capsys.readouterr().out
    assert "The passes compared weights: 1,204, gradients: 24\n" in text
    assert f"The arguments of t.py: {ARGUMENTS}\n" in text
    answer = "\n".join(line.plain for line in describe(script))
    assert "(compared gradients: 24, weights: 4)" in answer
    assert ARGUMENTS in answer


def test_each_script_of_a_merged_run_has_its_own_arguments(result_of, record_of, capsys):
    given = {"a.py": "--one", "b.py": "--two", "c.py": ""}
    parts = [
        record_of([], arguments=own, environment=Environment(targets={name: TargetEnvironment()})).run
        for name, own in given.items()
    ]
    record = record_of([result_of("a.b", target=name, kvstore="script") for name in given], parts=parts)
    terminal.print_summary(record, Path("out"))
    lines = [line for line in capsys.readouterr().out.splitlines() if "arguments" in line]
    assert lines == ["note: The arguments of a.py: --one", "note: The arguments of b.py: --two"]


def test_no_count_is_made_up_for_a_pass_of_release_1(result_of, record_of, script, tmp_path):
    old = result_of("a.b", target="t.py", kvstore="script", replay="kvproof script t.py --devices 2 -- --lr 1")
    publish(record_of([old]), tmp_path)
    page = (tmp_path / "index.html").read_text()
    assert "the counts were not recorded" in page
    assert "The arguments of t.py: --lr 1" in page
    assert "compared" not in (tmp_path / "summary.md").read_text() + (tmp_path / "junit.xml").read_text()
    assert passes.totals([old, *script.results]).endswith("; not recorded for 1 passing cell")
