import numpy as np
import pytest
from scipy import stats

from fedquantile.errors import InputError, NotIdentifiedError
from fedquantile.quantile.coefficients import Estimates, coef_table, equal_slopes_test, wald_test

TERMS = ("Intercept", "age", "arm[b]", "arm[c]")
VALUES = np.array([[1.0, 2, 3, 4], [1, 5, 3, 0]])


def estimates(df=np.inf):
    """Variances of 4, and a covariance of 1 between a term's two quantiles."""
    return Estimates(
        quantiles=(0.25, 0.75),
        terms=TERMS,
        values=VALUES,
        covariance=np.kron([[4, 1], [1, 4]], np.eye(4)),
        method="made",
        df=df,
    )


@pytest.mark.parametrize(("df", "law"), [(np.inf, stats.norm), (7, stats.t(7))])
def test_intervals_and_p_values_follow_the_law(df, law):
    table = coef_table(estimates(df), 0.8)
    assert " ".join(table) == "quantile term estimate std_error lower upper p_value"
    assert table.loc[5, ["quantile", "term", "estimate"]].tolist() == [0.75, "age", 5]
    np.testing.assert_allclose(table["upper"], VALUES.ravel() + 2 * law.ppf(0.9))
    np.testing.assert_allclose(table["lower"], VALUES.ravel() - 2 * law.ppf(0.9))
    np.testing.assert_allclose(table["p_value"], 2 * law.sf(VALUES.ravel() / 2))
    np.testing.assert_allclose(wald_test(estimates(df), "age")["p_value"], table["p_value"][1::4])


def test_a_categorical_column_stands_for_all_its_terms():
    result = wald_test(estimates(), "arm")
    np.testing.assert_allclose(result["p_value"], stats.chi2.sf([25 / 4, 9 / 4], 2))
    assert result.equals(wald_test(estimates(), [[0, 1, 0], [0, 0, 1]]))


def test_a_combination_is_tested_against_its_value():
    result = wald_test(estimates(9), {"age": 1, "arm[b]": -2}, value=1)
    np.testing.assert_allclose(result["statistic"], [25 / 20, 4 / 20])
    np.testing.assert_allclose(result["p_value"], stats.f.sf([25 / 20, 4 / 20], 1, 9))


def test_equal_slopes_use_the_covariance_across_quantiles():
    result = equal_slopes_test(estimates())
    assert result["term"].tolist() == ["(all)", *TERMS[1:]]
    np.testing.assert_allclose(result["statistic"], [25 / 18, 9 / 6, 0, 16 / 6])
    assert equal_slopes_test(estimates(), "arm")["df"].tolist() == [2, 1, 1]


@pytest.mark.parametrize("hypotheses", ["weight", [], {"age": 0}, [1, 2], {"age": "x"}, None])
def test_malformed_hypotheses_are_refused(hypotheses):
    with pytest.raises(InputError):
        wald_test(estimates(), hypotheses)


def test_repeated_hypotheses_and_wrong_values_are_refused():
    with pytest.raises(NotIdentifiedError, match="repeat one another"):
        wald_test(estimates(), ["age", {"age": 2}])
    with pytest.raises(InputError, match="one a hypothesis"):
        wald_test(estimates(), "arm", value=[1, 2, 3])
    with pytest.raises(InputError, match="confidence_level"):
        coef_table(estimates(), 95)
