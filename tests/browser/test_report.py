"""The report in Chromium, which `make test-browser` installs. SCREENSHOT names a PNG to write."""

import csv
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from millrace.launch.compare import write_comparison
from tests.records import FORMULA, MARKUP, record

NAMES = ["grpo", "reinforce_pp_baseline async", FORMULA, "a name that is long " * 3 + "!"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    runs = [
        record(root / f"{index}-{seed}", name, seed, steps=40, algorithm={"clip_high": index / 10})
        for index, name in enumerate(NAMES)
        for seed in range(3)
    ]
    write_comparison(runs, [root / "report.html", root / "table.csv"], root / "plots")
    return root


@pytest.fixture(scope="module")
def browser():
    chromium = shutil.which("chromium")
    assert chromium, "chromium is not on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture
def page(browser, folder):
    """Offline. Nothing that a test opens may complain, or ask for anything but a file of ours."""
    page, events = browser.new_page(offline=True, viewport={"width": 1040, "height": 900}), []
    for kind in ("console", "pageerror", "dialog"):
        page.on(kind, lambda event: events.append(event))
    page.on("request", lambda it: it.is_navigation_request() or events.append(it.url))
    page.goto((folder / "report.html").as_uri())
    yield page
    page.close()
    assert events == []


def test_samples_and_names_are_shown_and_never_run(page):
    if path := os.environ.get("SCREENSHOT"):
        page.screenshot(path=path, full_page=True)
    assert page.title() != "ran"
    assert page.locator("script, img, pre *, th *").count() == 0
    shown = page.locator("pre.completion:visible").all_inner_texts()
    assert [shown[0], shown[-1]] == [f"{MARKUP} \\x1b[2J\\ud800 at {step}." for step in (1, 40)]
    assert page.locator("#results thead th").all_inner_texts() == ["", *NAMES]
    assert page.locator("#differences tbody tr").inner_text().split() == [
        "algorithm.clip_high",
        "0.0",
        "0.1",
        "0.2",
        "0.3",
    ]


def test_the_table_downloads_with_its_formula_made_text(page, folder):
    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    text = download.value.path().read_text()
    assert text == (folder / "table.csv").read_text()
    assert "'" + FORMULA in {row[0] for row in csv.reader(text.splitlines())}


@pytest.mark.parametrize("width", [400, 1040])
def test_the_page_does_not_scroll_sideways(page, width):
    page.set_viewport_size({"width": width, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_each_plot_stands_alone_with_its_labels_whole_and_apart(page, folder):
    files = list(folder.glob("plots/*.svg"))
    assert len(files) == page.locator("svg").count() >= 8
    for file in files:
        page.goto(file.as_uri())
        assert page.locator("polyline").count() == 2 * len(NAMES)  # a curve, and its legend
        frame, *boxes = page.locator("svg, text").evaluate_all(
            "all => all.map(each => each.getBoundingClientRect().toJSON())"
        )
        for index, box in enumerate(boxes):
            assert min(box["left"], box["top"]) >= 0, file
            assert all(box[side] <= frame[side] for side in ("right", "bottom")), file
            assert not any(overlap(box, other) for other in boxes[:index]), file


def overlap(a, b):
    across = min(a["right"], b["right"]) - max(a["left"], b["left"])
    return min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) > 1
