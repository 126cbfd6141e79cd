"""Arguments in the types that other libraries hand over."""

import numpy as np
import pandas as pd
import pytest

import fedquantile as fq

pytestmark = pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")

RNG = np.random.default_rng(0)
X = pd.DataFrame({"x": RNG.normal(size=400)})
TRUE, END = np.exp(0.5 * X.x.to_numpy() + RNG.normal(size=400)), RNG.uniform(2, 12, 400)
TIME, EVENT, SITES = np.minimum(TRUE, END), TRUE <= END, np.arange(400) % 2
Y = np.array(list(zip(EVENT, TIME, strict=True)), dtype=[("cens", "?"), ("time", "<f8")])


@pytest.mark.parametrize(
    "result",
    [
        lambda y, **e: fq.QuantileRegressor().fit(X, y, **e).coef_,
        lambda y, **e: fq.FederatedQuantileRegressor().fit(X, y, SITES, **e).coef_,
        lambda y, **e: (
            fq.PersonalizedConformalRegressor(random_state=0)
            .fit_conformalize(X, y, **e)
            .predict_interval(X)[1]
        ),
    ],
    ids=["one table", "federated", "conformal"],
)
def test_scikit_survivals_y_is_a_time_and_an_event(result):
    np.testing.assert_array_equal(result(Y), result(TIME, event=EVENT))


def test_other_records_and_a_second_event_are_refused():
    with pytest.raises(fq.InputError, match="holds the event already"):
        fq.QuantileRegressor().fit(X, Y, event=EVENT)
    with pytest.raises(fq.InputError, match="y has the fields 'time', 'cens'"):
        fq.QuantileRegressor().fit(X, Y[["time", "cens"]])


def test_n_jobs_may_be_numpys_integer():
    one, two = (
        fq.FederatedQuantileRegressor(n_jobs=n).fit(X, TIME, SITES) for n in (1, np.int64(2))
    )
    np.testing.assert_array_equal(one.coef_, two.coef_)
