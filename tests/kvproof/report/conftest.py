import os
import shutil

import msgspec
import pytest
from playwright.sync_api import sync_playwright

from kvproof.model.record import Environment, FaultOutcome, Series, TargetEnvironment
from kvproof.report import publish

HOSTILE = (
    "HOSTILE\"'></pre></title></svg><script>window.hit=1</script><img src=x onerror=window.hit=1>]]>&amp;{{7*7}}"
    "\x1b[31m\x1b]0;t\x07\x00\x08\r\x9b\u202e\ud800\uffff[bold]é😀\n```\n# [a](b) *c* \\| ` | @me"
)


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if program is None:
        (pytest.fail if os.environ.get("KVPROOF_REQUIRE_TOOLS") == "1" else pytest.skip)("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def visit(browser):
    """Give an opener of pages, none of which may log an error or ask for anything but a file."""
    pages, complaints = [], []

    def open_page(file, *, now=None, **options):
        page = browser.new_page(offline=True, **options)
        pages.append(page)
        page.set_default_timeout(90_000)
        page.on("pageerror", complaints.append)
        page.on("console", complaints.append)
        page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
        if now:
            page.clock.set_fixed_time(now)
        page.goto(file.as_uri())
        return page

    yield open_page
    for page in pages:
        page.close()
    assert not complaints


@pytest.fixture(scope="session")
def mixed(result_of, record_of):
    """A run on two targets, with every verdict."""
    diagnosis = {
        "cause": "update-count",
        "message": "key 'fc1' took 12 updates in 3 steps",
        "where": "step 1, replica 0",
        "seen": "12 updates",
        "due": "3 updates",
        "pattern": "4 x expected, which equals the device count",
        "series": Series("updates of fc1", [1, 2, 3], [4, 8, 12], [1, 2, 3]),
        "evidence": "evidence/a #1.json",
        "duration_s": 1.25,
    }
    results = [
        result_of("counts.updates", devices=1),
        result_of("counts.updates", "fail", devices=4, **diagnosis),
        result_of("counts.updates", "fail", devices=4, kvstore="dist_sync", workers=2, flaky=True, **diagnosis),
        result_of("init.once", "error", cause="no-result", message="the worker vanished"),
        result_of("notebook.trainer", kvstore="notebook", notice="drop this known failure"),
        result_of(
            "counts.updates", "known", target="torch", cause="drift", notice="Adam under Join", device_mode="gpu"
        ),
        result_of("init.once", "skip", target="torch", message="no second entry point", device_mode="gpu"),
        result_of("data.order", "warn", target="torch", cause="padding", message="2 samples repeat", device_mode="gpu"),
    ]
    torch = TargetEnvironment(packages={"torch": "2.13.0"}, conventions={"reduction": "mean"})
    environment = Environment(commit="abc123", gpus=["A100"], targets={"torch": torch})
    return record_of(results, name="nightly", environment=environment, notes=["the second epoch was not reached"])


@pytest.fixture(scope="session")
def mixed_out(mixed, tmp_path_factory):
    out = tmp_path_factory.mktemp("mixed")
    (out / "evidence").mkdir()
    (out / "evidence" / "a #1.json").write_text("the scenario")
    publish(mixed, out)
    return out


def _filled(struct, text, *, spare=()):
    """Return the struct with `text` in every field that holds free text."""
    fields = [field.name for field in msgspec.structs.fields(struct) if field.type in (str, str | None)]
    return msgspec.structs.replace(struct, **{name: text for name in fields if name not in spare})


@pytest.fixture(scope="session")
def hostile_nights(result_of, record_of):
    """Two runs of one name with hostile text everywhere, between which every kind of thing changes."""

    def night(number, verdicts):
        text = f"{HOSTILE}{number}"
        series = Series(text, [1], [1], [2])
        results = [_filled(result_of("a", verdict, series=series, invariants=(text,)), text) for verdict in verdicts]
        for position, result in enumerate(results):
            result.id = f"{HOSTILE}{position}"
        results[0].target = "another"
        results[0].kvstore, results[4].compared = "script", {text: 1}
        target = _filled(TargetEnvironment(packages={text: text}, conventions={text: text}), text)
        environment = _filled(Environment(gpus=[text], targets={text: target}), text)
        fault = _filled(FaultOutcome(name="", caught_by=[text], invariants=(text,)), text)
        record = record_of(results, night=number, environment=environment, notes=[text], faults=[fault])
        record.run = msgspec.structs.replace(
            _filled(record.run, text, spare=["started"]), name=HOSTILE, arguments=HOSTILE
        )
        return record

    return night(1, ["pass"] * 3 + ["fail"] * 4), night(2, ["fail", "error", "skip", "known", "pass", "warn"])


@pytest.fixture(scope="session")
def hostile_out(hostile_nights, tmp_path_factory):
    out = tmp_path_factory.mktemp("hostile")
    for record in hostile_nights:
        triage = publish(record, out, archive=out / "archive")
    assert triage.previous is not None
    return out


@pytest.fixture(scope="session")
def huge(result_of, record_of):
    """10,000 cells, half of them failing for 50 causes, with long messages that grow when they are escaped."""
    long = {"message": "<&>" * 1000, "output": '"' * 3000, "series": Series("x", [*range(500)], [1] * 500, [2] * 500)}
    results = [
        result_of(f"family{n // 500}.check{n // 20}", kvstore=f"store{n % 5}", devices=1 + n // 5 % 4)
        for n in range(10_000)
    ]
    for number in range(0, 10_000, 2):
        results[number] = msgspec.structs.replace(results[number], verdict="fail", cause=f"cause{number % 100}", **long)
    return record_of(results)
