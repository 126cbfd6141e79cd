import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from fedquantile.cli.main import run_command
from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.sums import RoundAnswer, RoundRequest

SITES = ("a", "b", "c")
STUDY = fq.Study(
    outcome="cost",
    columns=[fq.Column("age"), fq.Column("smoker", "categorical", ("no", "yes"))],
    quantiles=(0.25, 0.5),
)
SUMMARIES = "a.json b.json c.json"
FIRST, SECOND = "a1.json b1.json c1.json", "a2.json b2.json c2.json"


def combine(files, more="--request request.json"):
    return f"combine study.toml {files} -o model.json {more}"


def answer(site, request, output, more=""):
    return f"answer study.toml {site}.csv {request} --site {site} -o {output} --log log {more}"


@pytest.fixture(scope="module")
def exchanged(tmp_path_factory, patients):
    """A folder with the files of a whole study, whose sites differ in slope and noise."""
    folder = tmp_path_factory.mktemp("rounds")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        STUDY.save("study.toml")
        model = fq.FederatedQuantileRegressor(study=STUDY)
        for k, site in enumerate(SITES):
            rows = patients(k, 200)
            rows["cost"] = (rows.cost * (1 + k)).round(3)
            rows.to_csv(f"{site}.csv", index=False)
            model.summarize(rows, rows.cost, site=site).save(f"{site}.json")
        for number, files in ((1, SUMMARIES), (2, f"{SUMMARIES} {FIRST}")):
            lines = [combine(files, f"--request request{number}.json")]
            lines += [answer(s, f"request{number}.json", f"{s}{number}.json") for s in SITES]
            assert [run_command(line.split()) for line in lines] == [0] * 4
    return folder


@pytest.fixture(autouse=True)
def files(cli, exchanged, capsys):
    shutil.copytree(exchanged, ".", dirs_exist_ok=True)
    capsys.readouterr()


def test_the_files_give_the_fit_in_process_and_the_last_request_is_removed(cli):
    assert "Another exchange is needed" in cli(combine(f"{SUMMARIES} {FIRST}")).err
    assert Path("request.json").read_bytes() == Path("request2.json").read_bytes()
    ended = cli(combine(f"{SECOND} {SUMMARIES} {FIRST}"))
    assert "No further exchange is needed" in ended.out and "still moving" not in ended.err
    assert not Path("request.json").exists()
    rows = pd.concat([pd.read_csv(f"{site}.csv").assign(site=site) for site in SITES])
    expected = fq.FederatedQuantileRegressor(method="iterative", study=STUDY)
    with pytest.warns(fq.HeterogeneityWarning):
        expected.fit(rows, rows.cost, rows.site)
    pd.testing.assert_frame_equal(fq.load("model.json").coef_table(), expected.coef_table())


def test_without_a_request_unfinished_rounds_say_how_to_go_on(cli):
    assert "give --request" in cli(combine(f"{SUMMARIES} {FIRST}", "")).err


def rewrite(source, target, factor):
    request = codec.load(source, RoundRequest)
    ((name, (query,)),) = request.models.items()
    moved = {name: (replace(query, points=query.points * factor),)}
    codec.save(replace(request, models=moved), target)


def test_a_request_with_another_processors_last_bits_is_the_same_request(cli):
    cli(combine(f"{SUMMARIES} {FIRST} {SECOND}"))
    before = fq.load("model.json").coef_
    rewrite("request2.json", "again.json", 1 + 1e-12)
    cli(answer("b", "again.json", "b2.json"))
    cli(combine(f"{SUMMARIES} {FIRST} {SECOND}"))
    np.testing.assert_allclose(fq.load("model.json").coef_, before, rtol=1e-8)


@pytest.mark.parametrize(
    ("given", "text"),
    [
        (f"{SUMMARIES} a1.json c1.json", "site 'b' to request 1 is missing"),
        (f"{SUMMARIES} {FIRST} a2.json", "site 'b', 'c' to request 2 is missing"),
        (f"{SUMMARIES} {SECOND}", "to request 1 is missing"),
        (f"{SUMMARIES} {FIRST} b1.json", "b1.json and b1.json are both answers of site 'b'"),
        (f"a.json b.json {FIRST}", "c1.json is an answer of site 'c', which has no summary"),
        (f"{SUMMARIES} request1.json", "request1.json is a request"),
        (FIRST, "summaries too"),
        (f"{SUMMARIES} --random-effects", "no random effects"),
    ],
)
def test_files_that_do_not_belong_together_are_named_and_nothing_is_written(cli, given, text):
    before = Path("model.json").read_bytes()
    assert text in " ".join(cli(combine(given), ok=False).err.split())
    assert Path("model.json").read_bytes() == before and not Path("request.json").exists()


def test_stale_and_foreign_answers_are_named(cli):
    rewrite("request1.json", "other.json", 1.01)
    cli(answer("a", "other.json", "old.json"))
    assert "old.json: stale" in cli(combine(f"{SUMMARIES} old.json b1.json c1.json"), ok=False).err

    pd.read_csv("b.csv")[:150].to_csv("b.csv", index=False)
    assert "not those of its summary" in cli(answer("b", "request1.json", "x.json"), ok=False).err
    assert not Path("x.json").exists()
    cli("summarize study.toml b.csv --site b -o b.json --log log")
    assert "b1.json is stale" in cli(combine(f"{SUMMARIES} {FIRST}"), ok=False).err

    foreign = replace(codec.load("a1.json", RoundAnswer), study="another")
    codec.save(foreign, "a1.json")
    assert "a1.json is an answer for another study" in cli(combine(f"a.json {FIRST}"), ok=False).err


def test_the_rounds_go_on_without_a_site_whose_files_are_left_out(cli):
    cli(combine("a.json b.json a1.json b1.json a2.json b2.json"))
    assert fq.load("model.json").sites_ == ("a", "b")


def test_a_request_never_replaces_or_removes_another_file(cli):
    assert "not a request" in cli(combine(SUMMARIES, "--request a.csv"), ok=False).err


def test_each_answer_is_logged_and_its_points_are_capped(cli):
    entries = [json.loads(line) for line in Path("log").read_text().splitlines()]
    assert [(e["kind"], e.get("count", 1)) for e in entries if e["site"] == "a"] == [
        ("answer", 1),
        ("answer", 2),
    ]
    Path("policy.toml").write_text("max_answers = 4")
    rewrite("request2.json", "more.json", 1.01)
    refused = cli(answer("a", "more.json", "x.json", "--policy policy.toml"), ok=False)
    assert "max_answers" in refused.err and not Path("x.json").exists()


def test_a_site_answers_only_its_own_studys_request(cli):
    line = "answer study.toml a.csv request1.json --site d -o x.json --log log"
    assert "asks nothing of site 'd'" in cli(line, ok=False).err
    replace(STUDY, quantiles=(0.5,)).save("study.toml")
    assert "another study" in cli(answer("a", "request1.json", "x.json"), ok=False).err


def test_a_steward_can_read_both(cli):
    assert "asked of 'a', 'b', 'c'" in cli("inspect request2.json").out
    page = cli("inspect a2.json").out
    assert "site 'a' to request 2" in page and "near_covariance" in page and "SHA-256" in page
