"""Files as each release wrote them. Add a folder for a new format version; never edit an old one.

`expected.json` holds what the release that wrote them computed from `rows.csv`.
"""

import copy
import json
from pathlib import Path

import jsonschema
import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.disclosure.codec import FORMAT_VERSION, digest

HERE = Path(__file__).parent
VERSIONS = [HERE / f"v{version}" for version in range(1, FORMAT_VERSION + 1)]

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def folder(request):
    return request.param


def expected(folder, name):
    return json.loads((folder / "expected.json").read_text())[name]


def test_study_and_policy_files_keep_their_meaning(folder):
    for name, fingerprint in expected(folder, "fingerprints").items():
        assert fq.Study.load(folder / name).fingerprint == fingerprint
    policy = fq.Policy.load(folder / "policy.toml")
    assert (policy.min_cell, policy.min_rows, policy.allow_networks) == (11, 30, True)


def test_a_copied_summary_keeps_its_files_checksum(folder):
    path = folder / "summary-grade.json"
    assert digest(copy.deepcopy(fq.load(path))) == json.loads(path.read_text())["checksum"]


def test_summaries_still_combine_and_lend(folder):
    rows, summaries = pd.read_csv(folder / "rows.csv"), sorted(folder.glob("summary-cost-*.json"))
    model = fq.FederatedQuantileRegressor(study=folder / "cost.toml").combine(summaries)
    saved = fq.load(folder / "model.json").coef_table()
    # Weighting may improve in later releases; the reading of the files may not change.
    assert ((model.coef_table().estimate - saved.estimate).abs() < saved.std_error / 2).all()

    cp = fq.PersonalizedConformalRegressor(study=folder / "cost.toml")
    cp.fit_conformalize(rows, rows["cost"], sources=summaries, site="new")
    assert cp.source_weights_["predictor_weight"].sum() > 0.2
    cp = fq.PersonalizedConformalClassifier(study=folder / "grade.toml")
    cp.fit_conformalize(
        rows,
        rows["grade"],
        sources=[folder / "summary-grade.json"],
        site="new",
        groups=rows.patient,
    )
    assert (cp.predict_set(rows)[0] == rows["grade"]).mean() > 0.5


def test_a_model_gives_the_same_table_and_quantiles(folder):
    model, rows = fq.load(folder / "model.json"), pd.read_csv(folder / "rows.csv")[:8]
    table = model.coef_table()[["estimate", "std_error", "lower", "upper"]]
    np.testing.assert_allclose(table, expected(folder, "coefficients"), rtol=1e-9)
    np.testing.assert_allclose(
        model.predict(rows, site="south"), expected(folder, "quantiles"), 1e-9
    )


@pytest.mark.parametrize("folder", VERSIONS[1:], ids=lambda folder: folder.name)
def test_a_plan_gives_the_same_bands_and_its_summary_still_combines(folder):
    (fingerprint, band), rows = expected(folder, "plan"), pd.read_csv(folder / "rows.csv")[:4]
    assert fq.Study.load(folder / "plan.toml").fingerprint == fingerprint
    np.testing.assert_allclose(fq.load(folder / "plan.json")["adjusted"].predict_band(rows), band)
    model = fq.FederatedQuantileRegressor(study=folder / "plan.toml")
    assert model.combine([folder / "summary-plan.json"]).models_ == ("adjusted", "older")


def test_predictors_give_the_same_intervals_and_sets(folder):
    rows = pd.read_csv(folder / "rows.csv")[:8]
    for name, regions in expected(folder, "regions").items():
        cp = fq.load(folder / name)
        predict = cp.predict_set if hasattr(cp, "predict_set") else cp.predict_interval
        found = predict(rows, predictions=rows["model"] if cp.uses_ == "predictions" else None)[1]
        # Smooth models take single-precision cosines, whose last bit depends on the processor.
        np.testing.assert_allclose(found, regions, rtol=1e-5, err_msg=name)


def test_the_newest_samples_fit_the_published_schemas():
    samples = [path for path in VERSIONS[-1].glob("*.json") if path.name != "expected.json"]
    kinds = set()
    for path in samples:
        content = json.loads(path.read_text(encoding="utf-8"))
        kinds.add(kind := content["format"].removeprefix("fedquantile."))
        schema = (HERE.parents[1] / f"docs/schemas/{kind}.json").read_text(encoding="utf-8")
        jsonschema.Draft202012Validator(json.loads(schema)).validate(content)
    assert len(kinds) == 4
