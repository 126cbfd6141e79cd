import base64
import hashlib
import re
from dataclasses import replace
from html.parser import HTMLParser
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace as replace_fields

import fedquantile as fq
from fedquantile.views.page import write_report
from fedquantile.wording import rounded
from tests.report.runs import FORMULA, IMAGE, SCRIPT, small_run


class Page(HTMLParser):
    """A report's tags, and the text of each of its sections."""

    def __init__(self, folder, **material):
        super().__init__()
        self.tags, self.sections = [], {"": ""}
        if material:
            write_report(folder / "report.html", **material)
        self.feed((folder / "report.html").read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.append((tag, dict(attrs)))
        if tag == "section":
            self.sections[dict(attrs)["id"]] = ""

    def handle_data(self, data):
        self.sections[next(reversed(self.sections))] += data


@pytest.fixture(scope="module")
def run():
    return replace(small_run(), warnings=[f"A doubt about {SCRIPT}"])


@pytest.fixture(scope="module")
def page(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    (folder / "data.csv").write_bytes(b"rows")
    return Page(folder, run=run, files=[folder / "data.csv"])


def test_the_findings_come_first_and_agree_with_the_run(page, run):
    order = "found baseline coefficients methods predictions sites guarantees warnings released"
    assert list(page.sections)[1:] == [*order.split(), "versions"]
    found, both = page.sections["found"], run.overall.iloc[1]
    assert "At quantile 0.5, 2 of 2 slopes" in found
    assert f"held {both.coverage:.1%} of {both.rows} held-out" in found
    assert f"{rounded(both.score, both.gain_error)} with borrowing" in found


def test_every_coefficient_warning_and_hash_is_there(page, run):
    for row in run.model.coef_table().itertuples():
        assert rounded(row.lower, row.std_error) in page.sections["coefficients"]
    assert run.warnings[0] in page.sections["warnings"]
    assert "not differential privacy" in page.sections["released"]
    assert page.sections["released"].count("field by field") == 3
    hashes = [hashlib.sha256(b"rows").hexdigest(), run.study.fingerprint, fq.__version__]
    for text in [*hashes, *run.model.site_table()["checksum"]]:
        assert text in page.sections["versions"]


def test_names_stay_text_and_nothing_is_loaded(page):
    assert SCRIPT in page.sections["sites"] and FORMULA in page.sections["sites"]
    assert IMAGE in page.sections["coefficients"]
    assert "script" not in [tag for tag, _ in page.tags]
    links = [attrs[key] for _, attrs in page.tags for key in ("src", "href") if key in attrs]
    assert all(link.startswith(("data:", "#")) for link in links)
    images = [attrs["src"].partition(",")[2] for tag, attrs in page.tags if tag == "img"]
    texts = [list(ElementTree.fromstring(base64.b64decode(svg)).itertext()) for svg in images]
    assert len(images) >= 8 and any(FORMULA in text for text in texts)


@pytest.mark.parametrize(("factor", "verdict"), [(0.5, "helped"), (2, "did worse"), (1, "made no")])
def test_the_verdict_follows_the_held_out_rows(run, tmp_path, monkeypatch, factor, verdict):
    monkeypatch.setattr("fedquantile.views.predictions.blocks", lambda material: ())
    rows = run.held_out.copy()
    alone = rows["method"] == "alone"
    rows.loc[~alone, "score"] = factor * rows.loc[alone, "score"].to_numpy()
    found = Page(tmp_path, run=replace(run, held_out=rows, model=None)).sections["found"]
    assert f"Borrowing {verdict}" in found


def test_label_sets_have_no_coefficients(tmp_path):
    page = Page(tmp_path, run=small_run(classes=("no", SCRIPT)))
    assert "coefficients" not in page.sections
    assert "label sets held" in page.sections["found"] and "set size" in page.sections["found"]


def test_unbounded_intervals_are_named_and_do_not_spoil_the_comparison(tmp_path):
    page = Page(tmp_path, run=small_run(sizes=(200, 200, 25), level=0.95))
    assert "Some intervals are unbounded" in page.sections["found"]
    assert "of the 2 sites" in page.sections["found"]
    assert not re.search(r"\b(nan|inf)\b", page.sections["found"] + page.sections["predictions"])


def test_saved_files_give_a_report_in_any_mix(run, tmp_path):
    def reloaded(thing):
        thing.save(tmp_path / "file.json")
        return fq.load(tmp_path / "file.json")

    page = Page(tmp_path, summaries=[reloaded(one) for one in run.summaries])
    assert "no results yet" in page.sections["found"]
    page = Page(tmp_path, predictors=[reloaded(run.predictors[SCRIPT])])
    assert re.search(f"Borrowing .* at {re.escape(SCRIPT)}", page.sections["found"])
    assert run.predictors[SCRIPT].guarantee_ in page.sections["guarantees"]
    predictors = [reloaded(one) for one in run.predictors.values()]
    page = Page(tmp_path, model=reloaded(run.model), predictors=predictors, summaries=run.summaries)
    assert "of 3 sites" in page.sections["found"]
    assert "These files" not in page.sections["warnings"]


def test_files_that_do_not_belong_together_are_pointed_out(run, tmp_path):
    foreign = replace_fields(run.summaries[0], study="0" * 32, study_base="1" * 32)
    doubts = Page(tmp_path, summaries=[*run.summaries, foreign]).sections["warnings"]
    assert "different studies" in doubts and "more than one summary" in doubts


def test_a_report_needs_a_run_or_files_but_not_both(run, tmp_path):
    for material in ({}, {"run": run, "model": run.model}):
        with pytest.raises(fq.InputError, match="A report is on"):
            write_report(tmp_path / "report.html", **material)
