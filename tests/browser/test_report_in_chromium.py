"""The report in a real browser. It needs Playwright, and Chromium or Chrome on the PATH."""

import shutil
import warnings

import pytest
from msgspec.structs import replace
from playwright.sync_api import sync_playwright

import fedquantile as fq
from fedquantile.views.page import write_report
from tests.quantile.test_plans import MODELS, STUDY, patients
from tests.report.runs import FORMULA, IMAGE, SCRIPT, small_run


def long_named_plan():
    """A plan at 36 sites, in which every name and label is long."""
    long = "as recorded by the admitting physician within the first twenty-four hours"
    columns = [replace(c, label=f"{c.name.capitalize()} {long}") for c in STUDY.columns]
    columns[-1] = replace(columns[-1], label=IMAGE)
    models = {f"{name}, {long}": settings for name, settings in MODELS.items()}
    study = replace(
        STUDY,
        name=f"</title>{SCRIPT}",
        columns=columns,
        models=models,
        outcome_label=f"cost {long}",
    )
    names = [f"St {k}'s University Hospitals National Health Service Trust" for k in range(34)]
    sites = zip([SCRIPT, FORMULA, *names], patients(0, 36, 90).groupby("site"), strict=True)
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        summaries = [fq.summarize(study, rows, site=name) for name, (_, rows) in sites]
        model = fq.FederatedQuantileRegressor(study=study).combine(summaries)
    return {"model": model, "summaries": summaries}


@pytest.fixture(scope="module", params=["run", "plan"])
def report(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("report") / "report.html"
    material = {"run": small_run()} if request.param == "run" else long_named_plan()
    write_report(path, **material, files=[__file__])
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
    assert len(targets) >= 8 and all(page.locator(target).count() == 1 for target in targets)
