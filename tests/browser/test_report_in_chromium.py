"""The report in a real browser. It needs Playwright, and Chromium or Chrome on the PATH."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

from fedquantile.report.page import write_report
from tests.report.runs import FORMULA, IMAGE, SCRIPT, small_run


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    write_report(path, run=small_run(), files=[__file__])
    return path.as_uri()


@pytest.fixture(scope="module")
def browser():
    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    executable = next(found, None)
    assert executable, "Install Chromium or Chrome, and put it on the PATH."
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(scope="module", params=[1280, 360], ids=["desktop", "phone"])
def opened(request, browser, report):
    """The page with every fold open, the addresses that it asked for, and its complaints."""
    page = browser.new_page(viewport={"width": request.param, "height": 800}, offline=True)
    requests, complaints = [], []
    page.on("request", lambda sent: requests.append(sent.url))
    page.on("console", lambda message: complaints.append(message.text))
    page.goto(report)
    page.evaluate("document.querySelectorAll('details').forEach(fold => fold.open = true)")
    yield page, requests, complaints
    page.close()


def test_nothing_is_loaded_or_blocked(opened, report):
    _, requests, complaints = opened
    assert [url for url in requests if not url.startswith("data:")] == [report]
    assert not complaints


def test_the_page_does_not_scroll_sideways(opened):
    page = opened[0]
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_every_picture_is_drawn_at_a_readable_size(opened):
    widths = opened[0].evaluate("[...document.images].map(i => i.naturalWidth && i.clientWidth)")
    assert len(widths) >= 8 and min(widths) >= 300


def test_hostile_names_stay_text(opened):
    page = opened[0]
    text = page.inner_text("body")
    assert all(name in text for name in (SCRIPT, IMAGE, FORMULA))
    assert page.title().startswith(f"</title>{SCRIPT}")
    assert page.locator("script, img:not([src^='data:'])").count() == 0


def test_the_findings_are_on_the_first_screen_and_the_links_lead_somewhere(opened):
    page = opened[0]
    assert page.locator("#found").bounding_box()["y"] < 400
    targets = page.locator("nav a").evaluate_all("links => links.map(link => link.hash)")
    assert len(targets) == 7 and all(page.locator(target).count() == 1 for target in targets)
