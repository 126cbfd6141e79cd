"""Awkward tables and tampered files: the result is a sound region, or the library's own refusal."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.disclosure import codec

KINDS = {
    "normal": lambda rng, n: rng.normal(size=n),
    "counts": lambda rng, n: rng.poisson(0.7, n).astype(float),
    "constant": lambda rng, n: np.full(n, 0.1),
    "cauchy": lambda rng, n: rng.standard_cauchy(n) ** 3,
    "timestamp": lambda rng, n: 1.7e18 + 1e9 * rng.normal(size=n),
    "tiny": lambda rng, n: 1e-30 * rng.random(n),
    "spike": lambda rng, n: 1e9 * (rng.random(n) < 0.06),
}
kinds = st.sampled_from(sorted(KINDS))
pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.FedQuantileWarning")


@given(
    st.integers(0, 10**6),
    st.lists(kinds, max_size=3),
    kinds,
    kinds,
    st.integers(5, 60),
    st.sampled_from(["signed", "absolute", "outcome"]),
)
def test_any_table_gets_bounds_that_cover_the_rank(seed, columns, outcome, guess, n, score):
    rng, size = np.random.default_rng(seed), n + 79
    X = pd.DataFrame({f"c{j}": KINDS[kind](rng, size) for j, kind in enumerate(columns)})
    X = X.assign(text=rng.choice(["a", "b", None], size)).mask(lambda f: rng.random(f.shape) < 0.05)
    y, p = KINDS[outcome](rng, size), KINDS[guess](rng, size)
    cp = fq.PersonalizedConformalRegressor(conformity_score=score)
    try:
        sources = [cp.summarize(X[-60:], y[-60:], site="a", predictions=p[-60:])]
    except fq.PolicyError:
        sources = []
    cp.fit(X[19:-60], y[19:-60], sources=sources, site="t", predictions=p[19:-60])
    cp.conformalize(X[:19], y[:19], predictions=p[:19])
    lower, upper = cp.predict_interval(X, predictions=p)[1][:, :, 0].T
    assert np.isfinite([lower, upper]).all() and (lower <= upper).all()
    assert np.count_nonzero(((lower <= y) & (y <= upper))[:19]) >= 18
    if n <= 12:  # where the folds are smallest
        assert np.isfinite(cp.borrowing_report().gain)


def slots(value):
    """The place of every field, and of the first item of every list."""
    keys = value if isinstance(value, dict) else range(min(len(value), 1))
    for key in keys:
        yield value, key
        if isinstance(value[key], dict | list):
            yield from slots(value[key])


def tampered(data, text, part):
    document = json.loads(text)
    places = list(slots(document["body"][part] if part else document["body"]))
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    numbers = st.sampled_from([0.0, -1.0, 99.0, 1e-300, 1e99, -1e99])
    others = st.sampled_from([None, [], "x", "inf", 2**40, True])
    holder[key] = data.draw(numbers if isinstance(holder[key], float) else others)
    return json.dumps(document | {"checksum": codec.checksum(document["body"])})


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    rng, folder = np.random.default_rng(0), tmp_path_factory.mktemp("files")
    X = rng.normal(size=(160, 2))
    y, cp = X[:, 0] + rng.normal(size=160), fq.PersonalizedConformalRegressor()
    source = cp.summarize(X[:80], y[:80], site="a", predictions=X[:80, 0])
    X, y = X[80:], y[80:]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fq.FedQuantileWarning)
        cp.fit_conformalize(X, y, sources=[source], site="t", predictions=X[:, 0])
    cp.save(folder / "predictor.json")
    return X, y, codec.encode(source), (folder / "predictor.json").read_text(), folder / "bad.json"


@given(st.data())
def test_a_tampered_source_is_refused_or_harmless(files, data):
    X, y, source, _, path = files
    path.write_text(tampered(data, source, "conformal"))
    cp = fq.PersonalizedConformalRegressor()
    try:
        cp.fit(X[19:], y[19:], sources=[path], site="t", predictions=X[19:, 0])
    except fq.SummaryError as error:
        assert "bad.json" in str(error)
        return
    cp.conformalize(X[:19], y[:19], predictions=X[:19, 0])
    lower, upper = cp.predict_interval(X[:19], predictions=X[:19, 0])[1][:, :, 0].T
    assert np.count_nonzero((lower <= y[:19]) & (y[:19] <= upper)) == 18


@given(st.data())
def test_a_tampered_predictor_is_refused_or_gives_ordered_bounds(files, data):
    X, _, _, predictor, path = files
    path.write_text(tampered(data, predictor, None))
    try:
        cp = fq.load(path)
        bounds = cp.predict_interval(X, predictions=X[:, 0])[1]
    except fq.FedQuantileError:
        return
    assert (bounds[:, 0] <= bounds[:, 1]).all() and "Guarantee" in repr(cp)
