"""Two fields of one file, on nearly the same rows, must not subtract to a row."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import block_diag, eigh

import fedquantile as fq
from fedquantile.tables.splits import MOST_ROWS

COLUMNS = [fq.Column(name) for name in "abc"]


def table(n, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n, 4)), columns=[*"abcy"])


@pytest.mark.parametrize(("policy", "odd"), [("default", 1), ("default", 2), ("strict", 10)])
def test_a_few_rows_with_a_weight_of_their_own_are_refused(policy, odd):
    study = fq.Study(outcome="y", columns=COLUMNS, weight="w")
    frame = table(60).assign(w=1.0 + (np.arange(60) < odd))
    with pytest.raises(fq.PolicyError, match="weights differ"):
        fq.summarize(study, frame, site="a", policy=policy)


@pytest.mark.parametrize(("min_cell", "recovered"), [(1, True), (3, False)])
def test_the_one_person_with_two_rows_does_not_show_in_the_scores(min_cell, recovered):
    frame = table(60)
    frame.loc[:1] = [1.0, -0.5, 0.7, 3.0]
    model = fq.FederatedQuantileRegressor(0.5, policy=fq.Policy(min_cell=min_cell))
    summary = model.summarize(frame[[*"abc"]], frame.y, site="a", groups=[0, *range(59)])
    moments = block_diag(1, summary.moments.covariance)
    direction = moments @ eigh(summary.models["main"].quantile.scores, moments)[1][:, -1]
    centred = [1, *(frame.iloc[0, :3] - summary.moments.mean)]
    assert np.allclose(direction, direction[0] * np.array(centred), atol=1e-4) == recovered


def test_the_models_of_a_large_site_do_not_rest_on_all_rows_but_one():
    frame, study = table(MOST_ROWS + 1), fq.Study(outcome="y", columns=COLUMNS)
    summary = fq.summarize(study, frame, site="a", only="predictions", policy="strict")
    assert summary.conformal.centre[:3] == pytest.approx(summary.moments.mean, abs=1e-12)
