import copy

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import json

import fedquantile as fq
from fedquantile.conformal.predictors.sources import SourceModel, outcome_source
from fedquantile.disclosure import codec
from fedquantile.disclosure.messages.summary import Summary
from fedquantile.errors import SummaryError

X = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["a", "b", "c"])


@pytest.fixture(scope="module")
def document():
    y = X.a * X.b + np.sin(2 * X.c) + np.random.default_rng(1).normal(size=120) * np.exp(X.a) / 4
    return json.decode(
        codec.encode(fq.PersonalizedConformalRegressor().summarize(X, y, site="north"))
    )


def edited(document, path, change):
    """The summary with one field of its predictor changed, under a checksum that matches."""
    document = copy.deepcopy(document)
    holder = document["body"]["predictor"]
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = change(holder[path[-1]])
    document["checksum"] = codec.checksum(document["body"])
    return codec.decode(json.encode(document), Summary, source="north.json")


@pytest.mark.parametrize(
    ("path", "change", "fault"),
    [
        (("trees", "nodes", 0, 0), lambda _: 10**6, "names no cut"),
        (("trees", "nodes", 0, 0), lambda _: -2, "names no cut"),
        (("trees", "nodes", 0, 0), lambda _: -1, "splits below a leaf"),
        (("trees", "nodes", 0), lambda row: [-1] * len(row), "no row reaches"),
        (("trees", "nodes"), lambda rows: [row[:-1] for row in rows], "not whole"),
        (("trees", "nodes"), lambda rows: rows[:1] * 1001, "1 to 1000 trees"),
        (("trees", "nodes"), lambda _: [], "1 to 1000 trees"),
        (("trees", "leaves"), lambda rows: rows[:-1], "leaves has shape"),
        (("trees", "leaves", 0, 0, 0), lambda _: -(2**63), "leaves is out of range"),
        (("trees", "cut_terms", 0), lambda _: 3, "cut_terms is out of range"),
        (("trees", "thresholds", 0), lambda _: "inf", "not finite"),
        (("trees", "terms"), lambda terms: terms + 1, "does not match the columns"),
        (("smooth", "coefficients"), lambda rows: rows[1:], "coefficients has shape"),
        (("smooth", "basis", "spread", 0), lambda _: 0, "not positive"),
        (("smooth", "basis", "ramp_ends", 0), lambda _: -1e9, "does not end after"),
        (("smooth", "basis", "ramp_ends", 0), lambda _: 1e9, "out of order"),
        (("smooth", "basis", "ramp_terms", 0), lambda _: 0.5, "array of int64"),
        (("smooth", "basis", "phases"), lambda _: [0.0] * 513, "more than 512 cosines"),
        (("link", "spread"), lambda _: -1.0, "link is out of range"),
        (("link",), lambda _: None, "has no scale"),
        (("level",), lambda _: [0.0, 0.0], "one output"),
        (("skill",), lambda _: 2.0, "skill"),
    ],
)
def test_a_damaged_model_is_refused_by_name(document, path, change, fault):
    with pytest.raises(SummaryError, match=rf"north\.json.*{fault}"):
        edited(document, path, change)


@settings(max_examples=80)
@given(st.data())
def test_any_edit_is_refused_or_gives_finite_scores(document, data):
    path, value = [], document["body"]["predictor"]
    while isinstance(value, dict | list) and value and (not path or data.draw(st.integers(0, 9))):
        keys = list(value) if isinstance(value, dict) else range(len(value))
        path.append(data.draw(st.sampled_from(keys)))
        value = value[path[-1]]
    new = data.draw(st.sampled_from([None, [], 0, -1, 7, 1e-149, 1e5, -1e80, 1e99, 2**62, "inf"]))
    try:
        summary = edited(document, path, lambda _: new)
    except SummaryError:
        return
    source = SourceModel.of(outcome_source(summary), summary.columns)
    for values in source.location_and_scale(X.to_numpy().T, summary.predictor.link):
        assert np.isfinite(values).all()


def test_each_model_is_within_the_policy(document):
    part = edited(document, ("skill",), lambda skill: skill).predictor
    assert all(
        1 <= one.degrees_of_freedom <= 0.34 * 120 for one in (part.smooth, part.trees, part.scale)
    )
    assert part.trees.fewest_rows >= 11


def test_no_centre_is_an_exact_mean(document):
    basis = edited(document, ("skill",), lambda skill: skill).predictor.smooth.basis
    assert (
        1e-5 < np.abs(basis.centre - X.mean()).min() < np.abs(basis.centre - X.mean()).max() < 0.15
    )
