"""Any cell of any run can be found in Chromium, and every link leads to the cell that it stands for."""

from datetime import UTC, datetime, timedelta
from urllib.parse import urldefrag

import pytest

from kvproof.archive.store import Archive
from kvproof.cli import main
from kvproof.model.record import Series, save_record
from kvproof.report import publish, run_page
from kvproof.report.dashboard import write_dashboard

FAILURES = 260  # more than any page tells in full
LAST_FAILURE = f"reference/local/d4/w1/counts.updates[n{FAILURES - 1}]"
SNAPSHOT = "reference/dist_sync/d2/w2/resume.snapshot[adam,on-store]"
SKIPPED = "reference/dist_async/d2/w2/replicas.drift[n59]"
SCRIPT = "My Train.py/script/d2/w1/equivalence.gradient"
NOTEBOOK = f"notebooks/notebook/d2/w1/notebook.outputs[{'deep/' * 70}intro]"
RETIRED = "reference/local/d8/w1/init.once"
NEW = "reference/device/d4/w1/aggregation.sum"

# For each link: where it leads, and what the page says of it.
LINKS = """links => links.map(link => ({
  href: link.href, text: link.textContent, square: link.closest("td, .families li")?.className ?? "",
  row: link.closest("tr")?.cells[0].textContent ?? "", inHistory: link.closest(".history [data-group]") !== null}))"""
PLACES = """places => places.map(place => [place.id, place.closest("[data-cells]")?.dataset.cells ?? null,
  place.querySelector("code")?.textContent ?? null])"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory, result_of, record_of):
    """Three merged nights of a matrix, a script and a notebook, in `report` and `site`.

    A sum that is wrong on 2 devices is wrong on 4 too on the last night.
    """
    folder = tmp_path_factory.mktemp("finding")
    plot = Series("sum", [3, 4], [1, 2], [1, 3])
    for night in (1, 2, 3):
        matrix = [
            *(result_of(f"counts.updates[n{n}]", "fail", devices=4, cause=f"cause{n % 45}") for n in range(FAILURES)),
            *(
                result_of(f"replicas.drift[n{n}]", "skip", kvstore="dist_async", workers=2, message="not in step")
                for n in range(60)
            ),
            result_of("resume.snapshot[adam,on-store]", kvstore="dist_sync", workers=2, compared={"weights": 12}),
            result_of("resume.snapshot[adam,on-store]"),
            result_of("init.once", kvstore="dist_sync", workers=2, notice="drop this known failure"),
            result_of("data.order", "known", notice="padding"),
            result_of("aggregation.sum", "fail", kvstore="device", series=plot),
            result_of("aggregation.sum", "fail" if night == 3 else "pass", kvstore="device", devices=4, series=plot),
            *([result_of("init.once", devices=8)] if night == 1 else []),
            result_of(NOTEBOOK.split("/", 4)[-1], target="notebooks", kvstore="notebook"),
        ]
        script = [result_of("equivalence.gradient", target="My Train.py", kvstore="script", message="6 steps agree")]
        parts = [folder / f"{kind}-{night}" for kind in ("matrix", "script")]
        for part, results in zip(parts, (matrix, script), strict=True):
            save_record(record_of(results, night=night, id=part.name), part)
        places = ["--out", folder / "report", "--archive", folder / "archive"]
        assert main(["merge", "--name", "nightly", *map(str, parts + places)]) == 1
    now = datetime(2025, 1, 3, 3, tzinfo=UTC)
    write_dashboard(Archive(folder / "archive"), folder / "site", now=now, stale_after=timedelta(days=9999))
    return folder


def run_pages(folder):
    return sorted((folder / "site" / "run").glob("*/index.html"))


def find(page, words):
    """Type into the filter, and return the ids of the cells that then show."""
    page.fill("input", words)
    return page.locator("[data-cells] [id] code:visible, #found a:visible").all_inner_texts()


def target_id(page):
    page.wait_for_selector(":target")
    box = page.locator(":target").bounding_box()
    assert page.locator("nav").bounding_box()["height"] <= box["y"] < page.viewport_size["height"]
    return page.inner_text(":target code")


@pytest.mark.parametrize("name", ["report", "first run", "latest run", "front page", "history"])
def test_a_cell_is_found_by_its_id_by_a_part_of_it_and_by_words(visit, folder, name):
    file = {
        "report": folder / "report" / "index.html",
        "first run": run_pages(folder)[0],
        "latest run": run_pages(folder)[-1],
        "front page": folder / "site" / "index.html",
        "history": folder / "site" / "history" / "nightly.html",
    }[name]
    page = visit(file)
    for cell in (SNAPSHOT, SKIPPED, LAST_FAILURE, SCRIPT, NOTEBOOK, NEW):
        assert find(page, cell) == [cell]
        assert page.inner_text("output").startswith("1 of 32")
        assert page.locator("[data-cells] [id]:visible, #found li").bounding_box()["y"] < page.viewport_size["height"]
    for words in ("dist_sync resume.snapshot", "w2/RESUME.snap", f" '{SNAPSHOT}' "):
        assert find(page, words) == [SNAPSHOT]
    assert find(page, "no such cell") == []
    page.select_option("select", "skip")
    assert len(find(page, "")) == 60


def test_the_dashboard_leads_to_the_last_run_that_had_a_cell(visit, folder):
    first, _, latest = run_pages(folder)
    page = visit(folder / "site" / "index.html")
    for cell, file in ((SNAPSHOT, latest), (SKIPPED, latest), (LAST_FAILURE, latest), (RETIRED, first)):
        find(page, cell)
        assert ("last seen" in page.inner_text("#found")) == (file == first)
        page.click("#found a")
        assert (target_id(page), urldefrag(page.url).url) == (cell, file.as_uri())
        page.go_back()


def test_the_dashboard_lists_many_matches_in_portions(visit, folder):
    page = visit(folder / "site" / "index.html")
    assert len(find(page, "counts.updates")) == 200
    page.click("#found button")
    assert page.locator("#found a").count() == FAILURES
    assert page.locator("#found button").is_hidden()


def test_the_dashboard_finds_the_cells_of_names_that_it_does_not_tell_in_full(visit, tmp_path, result_of, record_of):
    archive = Archive(tmp_path / "archive")
    for name in "abcdefghij":
        archive.add(record_of([result_of(f"only.in_{name}")], name=name), evidence_from=tmp_path)
    write_dashboard(archive, tmp_path / "site", now=datetime.now(UTC), stale_after=timedelta(days=9999))
    assert len(find(visit(tmp_path / "site" / "index.html"), "only.in_")) == 10


def test_a_new_failure_leads_to_the_new_cell_and_not_to_an_old_one_of_its_cause(visit, folder):
    for file in (folder / "site" / "index.html", folder / "report" / "index.html"):
        page = visit(file)
        item = page.locator(".item", has_text="new failure")
        assert item.locator("li a").all_text_contents() == [NEW]
        item.locator("p a").click()
        assert target_id(page) == NEW
        assert "--devices 4" in page.inner_text(":target .replay")
        assert page.locator(":target svg").is_visible()


def test_every_link_leads_to_the_cell_that_it_stands_for(visit, folder):
    page, links, places = visit(folder / "report" / "index.html"), [], {}
    for file in [folder / "report" / "index.html", *(folder / "site").rglob("*.html")]:
        page.goto(file.as_uri())
        page.fill("input", "w2/")
        links += page.locator("a").evaluate_all(LINKS)
        own = page.locator("[id]").evaluate_all(PLACES)
        assert len({anchor for anchor, *_ in own}) == len(own)
        places |= {f"{file.as_uri()}#{anchor}": place for anchor, *place in own} | {file.as_uri(): [None, None]}
    assert len(links) > 2000
    for link in links:
        verdict, cell = places[link["href"]]
        if "/w" in link["text"]:
            assert link["text"] == cell
        if link["square"] and "#" in link["href"]:
            assert link["square"].split()[0] == verdict
        if link["inHistory"]:
            assert cell == link["row"] or cell.startswith(link["row"] + "/")
    assert {link["href"] for link in links} >= {href for href, (verdict, _) in places.items() if verdict}


def test_a_square_of_the_sheet_leads_to_its_own_row_and_column(visit, folder):
    page = visit(folder / "report" / "index.html")
    find(page, "dist_sync resume.snapshot")
    (square,) = page.locator("#cells td:not(.unmatched) a:visible").all()
    square.click()
    assert target_id(page) == SNAPSHOT
    assert "weights: 12" in page.inner_text(":target")


def test_a_link_to_a_skipped_cell_shows_the_reason(visit, folder):
    page = visit(folder / "site" / "index.html")
    find(page, SKIPPED)
    page.click("#found a")
    assert target_id(page) == SKIPPED
    assert "not in step" in page.inner_text(":target")


def test_the_latest_run_s_page_is_as_full_as_its_report(visit, folder):
    report, latest = (
        visit(file).text_content("main") for file in (folder / "report" / "index.html", run_pages(folder)[-1])
    )
    assert latest == report
    assert SKIPPED in latest


@pytest.mark.parametrize("name", ["report", "site"])
def test_the_filter_still_holds_after_back(visit, folder, name):
    page = visit(folder / name / "index.html")
    find(page, SNAPSHOT)
    page.goto(run_pages(folder)[0].as_uri())
    page.go_back()
    page.wait_for_selector("output:has-text('1 of')")
    assert page.input_value("input") == SNAPSHOT
    assert page.locator("[data-cells] [id]:visible, #found li").count() == 1


def test_a_replay_command_is_copied_whole_with_the_keyboard_alone(visit, tmp_path, result_of, record_of):
    command = f"kvproof script t.py -- --note '<a>  &amp;' --paths {'x' * 5000}"
    publish(record_of([result_of("a.b", "fail", replay=command)]), tmp_path)
    page = visit(tmp_path / "index.html")
    page.focus(".cell > summary")
    for element in (".replay", ".copy"):
        page.keyboard.press("Tab")
        assert page.locator(f"{element}:focus").count() == 1
    page.keyboard.press("Enter")
    assert page.inner_text(".copy") == "Copied"
    page.focus("input")
    page.keyboard.press("Control+V")
    assert page.input_value("input") == command


@pytest.mark.parametrize("width", [1280, 360])
@pytest.mark.parametrize(
    ("file", "table"), [("report/index.html", "#cells table"), ("site/history/nightly.html", ".history")]
)
def test_a_grid_keeps_its_headings_while_it_scrolls(visit, folder, width, file, table):
    page = visit(folder / file, viewport={"width": width, "height": 700})
    page.locator("#cells details").evaluate_all("all => all.forEach(details => details.open = true)")
    page.evaluate("async () => { for (let n = 0; n < 3; n++) await new Promise(requestAnimationFrame); }")
    grid = page.locator(table).first
    row = grid.locator("tbody tr").nth(150)
    row.locator("td").last.evaluate("square => square.scrollIntoView({block: 'center', inline: 'end'})")
    uncovered = """cell => {
      const {x, y, width, height} = cell.getBoundingClientRect();
      return cell.contains(document.elementFromPoint(x + width / 2, y + height / 2));
    }"""
    for cell in (grid.locator("thead th").last, row.locator("th"), row.locator("td").last):
        assert cell.evaluate(uncovered)


def test_of_too_many_matches_the_one_with_the_very_id_is_shown(visit, tmp_path, result_of, record_of):
    results = [*(result_of(f"a.b[{n}]") for n in range(1001)), result_of("a.b")]
    publish(record_of(results), tmp_path)
    page = visit(tmp_path / "index.html")
    page.fill("input", results[-1].id)
    assert page.inner_text("output") == "1,002 of 1,002 cells; 1,000 shown"
    assert page.locator("#passes li").last.is_visible()


def test_a_failure_that_is_found_alone_is_unfolded_until_the_filter_is_cleared(visit, folder):
    page = visit(folder / "report" / "index.html")
    unfolded = page.locator(".cell[open]").count()
    find(page, LAST_FAILURE)
    assert f"n{FAILURES - 1}" in page.inner_text(".replay:visible")
    find(page, "")
    assert page.locator(".cell[open]").count() == unfolded


def test_a_large_run_costs_a_few_hundred_bytes_for_each_cell(result_of, record_of):
    compared = {"weights": 120, "gradients": 120}
    results = [
        result_of(f"family.check{n // 20}[adam,on-store]", kvstore=f"store{n % 20}", compared=compared)
        for n in range(5000)
    ]
    assert len(run_page.render(record_of(results), None, ()).encode()) < 300 * len(results)
