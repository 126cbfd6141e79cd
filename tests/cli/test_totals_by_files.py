"""Sealed totals by files: sites of any size give the pooled analysis."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from msgspec.structs import replace

import fedquantile as fq
from benchmarks.disclosure.forged import forged_query
from fedquantile.disclosure import codec, seal
from fedquantile.disclosure.messages.totals import Answer, Question, Request
from fedquantile.disclosure.noise import home
from fedquantile.disclosure.site import Site
from fedquantile.quantile.totals.contribution import Contribution
from fedquantile.quantile.totals.start import LOCATE_SIZE
from fedquantile.quantile.totals.sums import SumsKind, blocks
from fedquantile.tables.rows import table_rows

COLUMNS = [fq.Column("age"), fq.Column("smoker", "categorical", ("no", "yes"))]
STUDY = fq.Study(
    outcome="cost", columns=COLUMNS, quantiles=[0.5], models={"m": {"exposure": "smoker"}}
)
COMBINE = "combine study.toml in -o model.json"


@pytest.fixture
def begun(cli, patients):
    """Writes the summaries of sites of these sizes, and gives all their rows."""

    def begin(sizes=(90, 60, 12, 7, 15)):
        STUDY.save("study.toml")
        Path("in").mkdir()
        tables = {f"s{k}": patients(k, n) for k, n in enumerate(sizes)}
        for site, table in tables.items():
            table.to_csv(f"{site}.csv", index=False)
            cli(
                f"summarize study.toml {site}.csv --site {site} -o in/{site}.json --only "
                "coefficients"
            )
        return pd.concat(tables, names=["site"]).reset_index()

    return begin


def answer_line(site, number=1, code=None):
    return (
        f"answer study.toml {site}.csv request.json --site {site} -o in/{site}-{number}.json"
        + f" --roster {code}" * bool(code)
    )


def code_in(ended):
    return ended.out.split("--roster ")[-1].split()[0]


def finish(cli, sites, first=1):
    for number in range(first, 8):
        if "Each site runs" not in (ended := cli(COMBINE)).out:
            return number
        for site in sites:
            cli(answer_line(site, number, code_in(ended) if number == first else None))
    raise AssertionError("the exchanges do not end")


@pytest.mark.parametrize(("sizes", "exchanges"), [((90, 60, 12, 7, 15), 3), ((16,) * 14, 5)])
def test_every_person_counts_and_the_result_is_the_pooled_one(cli, begun, sizes, exchanges):
    rows = begun(sizes)
    assert finish(cli, rows.site.unique()) <= exchanges
    model = fq.load("model.json")["m"]
    pooled = (
        fq.QuantileRegressor(0.5).fit(rows[["age", "smoker", "site"]], rows.cost).coef_table()[1:3]
    )
    assert (model.n_rows_, len(model.sites_)) == (len(rows), len(sizes))
    assert (
        np.abs(model.coef_table().estimate[1:].to_numpy() - pooled.estimate)
        < 1.5 * pooled.std_error
    ).all()
    cli("describe study.toml in -o table.csv --numbers numbers.csv")
    figures = (
        pd.read_csv("numbers.csv")
        .query("site.isna() and column == 'age'")
        .set_index(["group", "statistic"])
        .value
    )
    smokers = rows.age[rows.smoker == "yes"]
    assert [figures["yes", "mean"], figures["yes", "sd"]] == pytest.approx(
        [smokers.mean(), smokers.std()], abs=1e-4
    )


def test_the_first_table_is_provisional_and_a_roster_is_confirmed_once(cli, begun):
    begun()
    ended = cli(COMBINE)
    assert "PROVISIONAL" in ended.out
    assert "has not confirmed this roster" in cli(answer_line("s0"), ok=False).err
    assert "does not have the code" in cli(answer_line("s0", code="AAAAA"), ok=False).err
    cli(answer_line("s0", code=code_in(ended)))
    first = Path("in/s0-1.json").read_bytes()
    cli(answer_line("s0"))
    assert Path("in/s0-1.json").read_bytes() == first
    Path("in/s4.json").unlink()
    cli(COMBINE)
    assert "confirmed, in 's4'" in cli(answer_line("s0"), ok=False).err


def test_a_site_that_never_answers_is_named_and_the_study_goes_on(cli, begun):
    begun()
    code, others = code_in(cli(COMBINE)), ["s0", "s1", "s2", "s3"]
    for site in others:
        cli(answer_line(site, code=code))
    assert "site 's4' to request 1 is missing" in cli(COMBINE, ok=False).err
    Path("in/s4.json").unlink()
    finish(cli, others)
    assert fq.load("model.json")["m"].n_rows_ == 169


def test_a_damaged_answer_and_an_answer_to_a_changed_request_are_named(cli, begun):
    sites, code = begun().site.unique(), code_in(cli(COMBINE))
    for site in sites:
        cli(answer_line(site, code=code))
    answer = codec.load("in/s1-1.json", Answer)
    codec.save(replace(answer, sealed=answer.sealed[4:8] + answer.sealed[4:]), "in/s1-1.json")
    assert "site 's1', was changed or damaged" in cli(COMBINE, ok=False).err
    request = codec.load("request.json", Request)
    query = replace(request.question.queries[0], planes=request.question.queries[0].planes + 1)
    codec.save(
        replace(request, question=replace(request.question, queries=(query,))), "request.json"
    )
    cli(answer_line("s1"))
    assert "'s1' answered another request" in cli(COMBINE, ok=False).err


@pytest.mark.parametrize("change", ["key", "rows"])
def test_only_the_key_and_the_rows_of_the_summary_answer(cli, begun, patients, change):
    begun()
    code = code_in(cli(COMBINE))
    if change == "key":
        (home() / "site.key").unlink()
    else:
        patients(0, 91).to_csv("s0.csv", index=False)
    assert change in cli(answer_line("s0", code=code), ok=False).err
    assert not Path("in/s0-1.json").exists()


def test_a_study_file_in_another_order_is_refused(cli, begun):
    begun()
    code = code_in(cli(COMBINE))
    replace(STUDY, columns=STUDY.columns[::-1]).save("study.toml")
    assert "another order" in cli(answer_line("s0", code=code), ok=False).err


def test_a_small_site_in_plainly_other_units_is_told_and_no_result_is_given(patients):
    rows = patients(0, 310).assign(site=np.minimum(np.arange(310) // 150, 2))
    rows.loc[rows.site == 2, "age"] *= 365
    model = fq.FederatedQuantileRegressor(0.5)
    with (
        pytest.warns(fq.DataWarning, match="site '2' lie far"),
        pytest.raises(fq.InputError, match="drowns"),
    ):
        model.fit(rows[["age", "smoker"]], rows.cost, rows.site)


@pytest.mark.parametrize("coded", ["as levels", "as 0 and 1"])
def test_a_level_of_two_people_has_no_slope_and_the_result_says_so(patients, coded):
    rows = pd.concat({k: patients(k, 100) for k in range(4)}, names=["site"]).reset_index()
    few = np.isin(np.arange(len(rows)), [3, 150])
    X = rows[["age", "smoker"]].assign(ward=np.where(few, "c", np.tile(["a", "b"], 200)))
    X = X if coded == "as levels" else X.assign(ward=few * 1.0)
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        model = fq.FederatedQuantileRegressor(method="iterative").fit(X, rows.cost, rows.site)
    assert not {"ward", "ward[c]"} & {*model.terms_} and "smoker[yes]" in model.terms_
    assert any("'ward'" in note and "o coefficient" in note for note in model.notes_)


def test_an_answer_without_the_counts_has_more_noise_each_time(cli, begun):
    begun()
    code, variances = code_in(cli(COMBINE)), []
    first = codec.decode(Path("request.json").read_bytes(), Request, source="")
    for number in (1, 2):
        asked = replace(first, question=replace(first.question, number=number))
        Path("request.json").write_bytes(codec.encode(asked))
        sealed = []
        for site in (one.site for one in first.roster):
            cli(answer_line(site, number, code))
            content = Path(f"in/{site}-{number}.json").read_bytes()
            sealed.append(codec.decode(content, Answer, source="").sealed)
        variances += [*seal.opened(sealed)[:2]]  # on the columns, and on the outcomes
    assert np.array(variances) / variances[0] == pytest.approx([1, 9, 4, 36])


def test_answers_with_the_counts_have_more_noise_after_the_third(cli, begun):
    sites = begun().site.unique()
    code, variances = code_in(cli(COMBINE)), []
    for site in sites:
        cli(answer_line(site, 1, code))
    cli(COMBINE)
    second = codec.decode(Path("request.json").read_bytes(), Request, source="")
    for number in range(2, 7):
        asked = replace(second, question=replace(second.question, number=number, grids=None))
        Path("request.json").write_bytes(codec.encode(asked))
        for site in sites:
            cli(answer_line(site, number))
        files = (Path(f"in/{site}-{number}.json").read_bytes() for site in sites)
        on_columns, on_outcomes, *_ = seal.opened(
            [codec.decode(content, Answer, source="").sealed for content in files]
        )
        variances.append(on_outcomes / on_columns)
    assert variances == pytest.approx([1, 1, 1, 2, 4])

    # One site's new rows change its exchange key, but not the roster's code.
    pd.read_csv("s0.csv")[1:].to_csv("s0.csv", index=False)
    for file in Path("in").glob("*-*.json"):
        file.unlink()
    cli("summarize study.toml s0.csv --site s0 -o in/s0.json --only coefficients")
    for number in (1, 2):
        cli(COMBINE)
        for site in sites:
            cli(answer_line(site, number))
    files = (Path(f"in/{site}-2.json").read_bytes() for site in sites)
    on_columns, on_outcomes, *_ = seal.opened(
        [codec.decode(content, Answer, source="").sealed for content in files]
    )
    assert on_outcomes / on_columns == pytest.approx(8)


def test_an_invented_partner_cannot_rescale_a_sites_noise(cli, begun):
    begun((90, 60))
    cli(COMBINE + " --method iterative")
    request = codec.decode(Path("request.json").read_bytes(), Request, source="")
    keys, seen = seal.SealKeys(b"1" * 32, b"2" * 32), []
    for number, noise in enumerate((0.5, 1.0), 1):
        roster = request.roster[0], keys.signed(replace(request.roster[1], noise=noise))
        question = replace(request.question, number=number, queries=(), locate=("outcome",))
        Path("request.json").write_bytes(
            codec.encode(replace(request, roster=roster, question=question))
        )
        cli(answer_line("s0", number))
        answer = codec.decode(Path(f"in/s0-{number}.json").read_bytes(), Answer, source="")
        own = keys.seal("s1", np.zeros(LOCATE_SIZE), roster, answer.request)
        seen.append(seal.opened([answer.sealed, own]))
    assert seen[0] == pytest.approx(seen[1]) and abs(seen[0][0] - 90) > 1e-3


def test_without_the_code_a_site_shows_only_that_a_small_group_is_not_empty(cli, begun):
    rows = begun((22, 60))
    smokers = (rows.query("site == 's0'").smoker == "yes").sum()
    assert 0 < smokers < 11
    cli(COMBINE + " --method iterative")
    request = codec.decode(Path("request.json").read_bytes(), Request, source="")
    site = Site(table_rows(pd.read_csv("s0.csv"), STUDY), site="s0", policy="default")
    groups = Contribution(site, request, "", trusting=False).counts()[5:]  # after the five cells
    assert set(groups[groups < 0.6 * 11]) == {0, 1e-6} and groups.max() > 13


def asked_of(rows, *partners, **question):
    """A site, and a request whose roster has it and partners that hold these columns."""
    site = Site(table_rows(rows, STUDY), site="s0", policy="default", rehearsal=0)
    others = [replace(site.member, site=f"p{k}", columns=one) for k, one in enumerate(partners)]
    question = Question(number=1, **question)
    return site, Request(study=None, question=question, roster=(*others, site.member))


def test_the_same_figures_under_two_names_do_not_share_their_noise(patients):
    asked = asked_of(patients(0, 60), ("age",), locate=("outcome", "model m"))
    first, second = np.split(Contribution(*asked, "").sums(), 2)
    assert (first - second).std() == pytest.approx(3 * np.sqrt(2), rel=0.2)


def test_without_the_code_a_sites_counts_do_not_change_with_its_partners(patients):
    rows, found = patients(0, 60), []
    for partners in ([("age",)], [("smoker",)], [("age",), ("smoker",)]):
        counts = Contribution(*asked_of(rows, *partners), "", trusting=False).counts()
        found.append(counts[counts > 10])
    assert len(found[0]) > 5 and all(np.array_equal(found[0], one) for one in found)


def test_people_whom_a_site_leaves_out_are_not_counted_as_cover(patients):
    counted = []
    for seed in range(20):
        rows = patients(seed, 60).assign(smoker=["yes"] * 4 + ["no"] * 56)
        counts = Contribution(*asked_of(rows, ("age", "smoker")), "", trusting=False).counts()
        counted.append(counts[3:5])
    assert np.mean(counted, axis=0) == pytest.approx([56, 0], abs=1)


def test_invented_sites_do_not_show_a_sites_score_through_its_square(patients):
    study = fq.Study(outcome="cost", columns=COLUMNS[:1], site_intercepts=False)
    site = Site(table_rows(patients(0, 60), study), site="s0", policy="default", rehearsal=0)
    # Everyone lies above this plane, so the site's score is far from zero.
    metric = {"centre": np.array([55.0]), "whitener": np.array([[0.1]]), "bound": 9.0}
    query = forged_query(study, np.array([[-50.0, 0.0]]), by_site=600.0, **metric)
    roster = tuple(replace(site.member, site=f"s{k}") for k in range(10))
    request = Request(study=None, question=Question(number=1, queries=(query,)), roster=roster)
    sizes = [np.prod(b.shape) for b in blocks(query, SumsKind.of(study.plan[0], False)).values()]
    seen = []
    for label in range(200):
        sums = Contribution(site, request, str(label), trusting=False).sums()[2:]
        *_, score, _, meat = np.split(sums, np.cumsum(sizes))[:7]
        seen.append([score[0], np.sqrt(meat[0])])
    assert np.mean(seen, axis=0) == pytest.approx(30, rel=0.1)
    assert np.std(seen, axis=0) == pytest.approx(1.5, rel=0.2)
