import json
import warnings

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fedquantile as fq
from fedquantile.disclosure import codec


def rows(seed, n=120):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"age": rng.normal(50, 9, n), "ward": rng.choice(["a", "b", "c"], n)})
    return X, 0.2 * X["age"] + rng.normal(size=n)


@pytest.fixture(scope="module")
def summary():
    return fq.PersonalizedConformalRegressor().summarize(*rows(0), site='nörth "1"')


@pytest.fixture(scope="module")
def content(summary):
    return codec.encode(summary)


def opened(tmp_path, data):
    (tmp_path / "north.json").write_bytes(data)
    return fq.load(tmp_path / "north.json")


def resealed(envelope):
    """As a faulty or hostile program would write it: with a checksum that fits."""
    return json.dumps({**envelope, "checksum": codec.checksum(envelope["body"])}).encode()


def test_a_summary_is_frozen_and_survives_its_file(summary, tmp_path):
    summary.save(tmp_path / "north.json")
    assert fq.load(tmp_path / "north.json") == summary
    with pytest.raises(AttributeError):
        summary.site = "south"
    with pytest.raises(ValueError, match="read-only"):
        summary.moments.mean[0] = 0


def test_layout_line_ends_and_a_byte_order_mark_do_not_matter(summary, content, tmp_path):
    text = json.dumps(json.loads(content), indent=3, sort_keys=True).replace("\n", "\r\n")
    assert opened(tmp_path, text.encode("utf-8-sig")) == summary


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data[: len(data) // 2], "cut off"),
        (lambda data: b"", "cut off"),
        (lambda data: data.replace(b'"used": 120', b'"used": 121'), "checksum"),
        (lambda data: data.replace(b'"format_version": 3', b'"format_version": 99'), "Upgrade"),
        (lambda data: b"age,ward\n1,a\n", "not a file that fedquantile wrote"),
        (lambda data: b'{"format": ' + b"[" * 10**6, "nested deeper"),
        (lambda data: data + b" " * codec.MAX_SUMMARY_BYTES, "limit"),
    ],
    ids=["half", "empty", "edited", "newer", "a table", "deep", "large"],
)
def test_a_damaged_file_is_named_with_the_cause(content, tmp_path, damage, cause):
    with pytest.raises(fq.SummaryError, match=rf"north\.json.*{cause}"):
        opened(tmp_path, damage(content))


@pytest.mark.parametrize(
    ("cell", "factor", "cause"), [(1, 1e6, "semi-definite"), (0, -1, "negative")]
)
def test_an_impossible_covariance_is_refused(tmp_path, cell, factor, cause):
    summary = fq.FederatedQuantileRegressor().summarize(*rows(0), site="north")
    envelope = json.loads(codec.encode(summary))
    envelope["body"]["models"]["main"]["covariance"][cell] *= factor
    with pytest.raises(fq.SummaryError, match=cause):
        opened(tmp_path, resealed(envelope))


@given(st.data())
def test_no_changed_byte_changes_a_summary_unnoticed(summary, content, tmp_path, data):
    at = data.draw(st.integers(0, len(content) - 1))
    try:
        loaded = opened(
            tmp_path, content[:at] + data.draw(st.binary(max_size=2)) + content[at + 1 :]
        )
    except fq.SummaryError as error:
        assert "north.json" in str(error)
    else:
        assert loaded == summary


def places(value, path=()):
    """Every field, and the first and last item of every list."""
    if isinstance(value, dict):
        children = list(value)
    else:
        children = sorted({0, len(value) - 1}) if isinstance(value, list) and value else []
    return [path] * bool(path) + [p for k in children for p in places(value[k], (*path, k))]


DELETE = object()
STRANGE = [
    DELETE,
    None,
    -1,
    0,
    1,
    7,
    10**9,
    -0.5,
    1e99,
    1e308,
    "inf",
    "x",
    [],
    [[]],
    [1, 2],
    {},
    True,
]


@pytest.fixture(scope="module")
def other():
    return fq.PersonalizedConformalRegressor().summarize(*rows(1), site="south")


@settings(max_examples=80)
@given(st.data())
def test_a_mutated_summary_is_refused_or_does_no_harm(content, other, tmp_path, data):
    envelope = json.loads(content)
    *parents, last = data.draw(st.sampled_from(places(envelope["body"])))
    holder = envelope["body"]
    for key in parents:
        holder = holder[key]
    if (value := data.draw(st.sampled_from(STRANGE))) is DELETE:
        del holder[last]
    else:
        holder[last] = value
    X, y = rows(2, 50)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            sources = [opened(tmp_path, resealed(envelope)), other]
            cp = fq.PersonalizedConformalRegressor().fit_conformalize(
                X, y, sources=sources, site="t"
            )
            assert np.isfinite(cp.predict_interval(X)[1]).all()
            table = fq.FederatedQuantileRegressor(0.5).combine(sources).coef_table()
            assert np.isfinite(table["estimate"]).all()
        except fq.FedQuantileError as error:
            assert str(error)
