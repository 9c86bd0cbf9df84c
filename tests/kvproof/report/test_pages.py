"""The report and the dashboard, opened from files in headless Chromium."""

from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from kvproof.archive.store import Archive
from kvproof.cli import main
from kvproof.model.record import Environment, FaultOutcome
from kvproof.report import publish, run_page
from kvproof.report.dashboard import write_dashboard

LAST_NIGHT = datetime(2025, 1, 4, 2, tzinfo=UTC)
PHONE = {"width": 360, "height": 740}

# The WCAG contrast ratio of the least legible text on the page.
WORST_CONTRAST = """() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(value => value / 255)
    .map(value => value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4)
    .reduce((sum, value, channel) => sum + value * [0.2126, 0.7152, 0.0722][channel], 0.05);
  const ground = node => {
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(node.parentElement) : colour;
  };
  return Math.min(...[...document.querySelectorAll("main *")].map(node => {
    const ratio = light(getComputedStyle(node).color) / light(ground(node));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def site(tmp_path_factory, mixed, mixed_out, result_of, record_of):
    """A dashboard of four nights. On the last, a GPU is lost, one cell starts to fail and one is gone."""
    folder = tmp_path_factory.mktemp("site")
    archive = Archive(folder / "archive")
    for night, verdict in enumerate(["pass", "error", "pass", "fail"], 1):
        results = [result_of("init.once"), result_of("counts.updates", verdict, evidence="evidence/a #1.json")]
        results += [result_of("init.once", devices=4)] * (night < 4)
        machine = Environment(gpus=["A100"] * (2 if night < 4 else 1))
        archive.add(record_of(results, night=night, name="gpus-2", environment=machine), evidence_from=mixed_out)
    write_dashboard(archive, folder, now=LAST_NIGHT, stale_after=timedelta(hours=36))
    return folder


def rows(page, table):
    script = "rows => rows.map(row => [...row.cells].map(cell => cell.innerText.trim()))"
    return page.locator(f"{table} tr:visible").evaluate_all(script)


def test_the_report_reads_without_scripts(visit, mixed, mixed_out):
    page = visit(mixed_out / "index.html", java_script_enabled=False)
    assert page.inner_text("h1") == "✗ FAIL 2 of 8 cells failed"
    assert rows(page, "#grids .card:first-child") == [
        ["kvstore", "1 device", "2 devices", "4 devices"],
        ["local", "✓ 1 pass", "? 1 error", "✗ 1 fail"],
        ["dist_sync, 2 workers", "not run", "not run", "✗ 1 fail"],
        ["notebook", "not run", "✓ 1 pass", "not run"],
    ]
    assert rows(page, "#conformance")[:2] == [
        ["check", "reference", "torch"],
        ["counts.updates", "✗ 2/3", "◆ 1"],
    ]
    text, failure = page.inner_text("main"), mixed.results[1]
    diagnosis = [failure.message, failure.where, failure.seen, failure.due, failure.pattern, failure.replay]
    context = ["device mode: gpu", "second epoch", "Adam under Join", "no second entry point", "2 samples repeat"]
    for words in [*diagnosis, *context, "drop this known failure", "A100", "2.13.0", "reduction\nmean"]:
        assert words in text
    assert page.locator("#findings svg").first.is_visible()
    assert page.locator("#filter").is_hidden()


def test_the_filter_finds_cells_by_word_and_by_verdict(visit, mixed_out):
    page = visit(mixed_out / "index.html")
    shown = page.locator("#findings .cell > summary code:visible")
    before = shown.all_inner_texts()
    page.fill("input", "DIST_SYNC update-count")
    assert shown.all_inner_texts() == ["reference/dist_sync/d4/w2/counts.updates"]
    page.fill("input", "")
    assert shown.all_inner_texts() == before
    page.select_option("select", "error")
    assert shown.all_inner_texts() == ["reference/local/d2/w1/init.once"]
    assert [row[0] for row in rows(page, "#cells tbody")] == ["init.once"]


def test_a_red_square_leads_to_its_folded_diagnosis(visit, mixed_out):
    page = visit(mixed_out / "index.html")
    page.click("#cells summary")
    page.locator("#cells td.fail a").last.click()
    page.wait_for_selector(":target .replay")
    assert "passed in a fresh world" in page.inner_text(":target")


def test_a_red_family_leads_to_its_diagnosis(visit, mixed_out):
    page = visit(mixed_out / "index.html")
    families = page.locator("#grids .card:first-child .families li")
    assert [" ".join(text.split()) for text in families.all_inner_texts()] == [
        "✗ counts 2/3 fail",
        "? init 1 error",
        "✓ notebook 1 pass",
    ]
    families.first.click()
    assert "One step counts as one update" in page.inner_text(":target")


def test_two_targets_or_two_reasons_are_never_one_finding(visit, tmp_path, result_of, record_of):
    known = [result_of(f"a.{reason}", "known", notice=f"because {reason}") for reason in "xy"]
    publish(record_of([result_of("a.b", "fail"), result_of("a.b", "fail", target="torch"), *known]), tmp_path)
    findings = visit(tmp_path / "index.html").locator(".finding").all_inner_texts()
    for finding, words in zip(findings, ["reference", "torch", "because x", "because y"], strict=True):
        assert words in finding


def test_the_faults_table_shows_who_caught_what(visit, tmp_path, result_of, record_of):
    faults = [
        FaultOutcome(name="double-init", caught_by=["init.once"], source="javascript:alert(1)"),
        FaultOutcome(name="both", caught_by=["init.once", "counts.updates"], source="https://example.org/1"),
        FaultOutcome(name="sly", caught_by=[]),
        FaultOutcome(name="dud", caught_by=[], fired=False),
    ]
    publish(record_of([result_of("a.b")], faults=faults), tmp_path)
    page = visit(tmp_path / "index.html")
    assert page.inner_text("h1") == "✗ FAIL 2 of 4 planted faults not caught"
    assert rows(page, "#faults") == [
        ["fault", "outcome", "counts.updates", "init.once"],
        ["double-init", "caught", "", "●"],
        ["both", "caught", "●", "●"],
        ["sly", "survived", "", ""],
        ["dud", "never fired", "", ""],
    ]
    assert page.locator("#faults a").evaluate_all("links => links.map(link => link.href)") == ["https://example.org/1"]


@pytest.mark.nightly
def test_a_report_of_ten_thousand_cells_stays_small_and_shows_each_cell(visit, huge, tmp_path):
    (tmp_path / "index.html").write_text(run_page.render(huge, None, ()))
    assert (tmp_path / "index.html").stat().st_size < 12e6
    page = visit(tmp_path / "index.html")
    assert [page.locator(what).count() for what in (".finding", "#cells td.fail", "#cells td.pass")] == [50, 5000, 5000]
    page.fill("input", "family19.check499")
    assert [row[0] for row in rows(page, "#cells tbody")] == ["family19.check499"]


def test_the_dashboard_leads_with_what_is_new_and_reads_without_scripts(visit, site):
    page = visit(site / "index.html", java_script_enabled=False)
    assert page.inner_text("h1") == "✗ FAIL gpus-2: 1 of 2 cells failed"
    assert page.inner_text("h2") == "Since the previous run: 1 new failure, 1 gone"
    assert ["GPU count (machine)", "2", "1"] in rows(page, ".changes")
    grid = {row[0]: "".join(row[1:]) for row in rows(page, ".history")}
    assert grid["the whole run"] == grid["reference/local/d2/w1/counts.updates"] == "✗✓?✓"
    assert grid["reference/local/d4/w1"] == grid["reference/local/d4/w1/init.once"] == "·✓✓✓"
    assert "reference/local/d2/w1/init.once" not in grid
    assert page.locator(".trends svg").count() == 3
    assert "Stale" not in page.inner_text("main")


def test_the_dashboard_filters_its_history(visit, site):
    page = visit(site / "history" / "gpus-2.html")
    page.fill("input", "d4")
    assert [row[0] for row in rows(page, ".history [data-group]") if row[1:]] == [
        "reference/local/d4/w1",
        "reference/local/d4/w1/init.once",
    ]


def test_a_stale_run_is_flagged_when_the_site_is_built_or_when_it_is_read(visit, site, tmp_path):
    assert "Stale" not in visit(site / "index.html", now=LAST_NIGHT + timedelta(hours=35)).inner_text("main")
    assert "Stale" in visit(site / "index.html", now=LAST_NIGHT + timedelta(hours=37)).inner_text("main")
    assert main(["dashboard", str(site / "archive"), "--out", str(tmp_path)]) == 0
    assert "Stale" in visit(tmp_path / "index.html", java_script_enabled=False).inner_text("main")


def test_every_link_leads_somewhere(visit, site, mixed_out):
    targets, page = set(), visit(site / "index.html")
    for file in [mixed_out / "index.html", *site.rglob("*.html")]:
        page.goto(file.as_uri())
        targets.update(page.locator("a").evaluate_all("links => links.map(link => link.href)"))
    assert sum(target.endswith("a%20%231.json") for target in targets) == 3
    for target in map(urlsplit, targets):
        assert f'id="{target.fragment}"' * bool(target.fragment) in Path(unquote(target.path)).read_text(), target


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_pages_fit_a_phone_and_are_legible_in_both_schemes(visit, site, mixed_out, scheme):
    page = visit(site / "index.html", viewport=PHONE, color_scheme=scheme)
    for file in (mixed_out / "index.html", site / "index.html", site / "history" / "gpus-2.html"):
        page.goto(file.as_uri())
        page.locator("details").evaluate_all("all => all.forEach(details => details.open = true)")
        assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        assert page.evaluate(WORST_CONTRAST) >= 4.5
        red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
        assert (int(red) > 128) == (scheme == "light")


def test_hostile_text_stays_text_on_every_page(visit, hostile_out, tmp_path):
    assert main(["dashboard", str(hostile_out / "archive"), "--out", str(tmp_path)]) == 0
    files = [hostile_out / "index.html", *tmp_path.rglob("*.html")]
    assert len(files) == 5
    page = visit(files[0], bypass_csp=True)
    for file in files:
        page.goto(file.as_uri())
        assert page.evaluate("[window.hit ?? 0, document.scripts.length, document.images.length]") == [0, 1, 0]
        assert "<script>window.hit=1</script>" in page.inner_text("main")
        page.fill("input", "<img")
        assert page.evaluate("[window.hit ?? 0, document.scripts.length, document.images.length]") == [0, 1, 0]
        assert "<img src=x" in page.locator(".lines li:visible").first.inner_text()
