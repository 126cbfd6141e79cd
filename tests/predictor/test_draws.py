import numpy as np

from fedquantile.data.study import Column
from fedquantile.predictor.draws import drawn, plan_draws


def test_draws_have_the_conditional_mean_and_variance():
    columns, covariance = [Column("a"), Column("b")], np.array([[1, 1.2], [1.2, 4]])
    plan = plan_draws(columns, np.array([False, True]), np.array([0, 10.0]), covariance, 10**6)
    values = np.array(list(drawn(plan, np.array([[-1.0, 2.0]]))))[:, 0]
    np.testing.assert_allclose(values.mean(axis=0), [8.8, 12.4], atol=1e-3)
    np.testing.assert_allclose(values.var(axis=0), 4 - 1.2**2, atol=1e-3)


def test_levels_and_indicators_are_drawn_whole_in_their_shares():
    columns = [Column("a"), Column("kind", "categorical", ("u", "v", "w")), Column("flag")]
    mean = np.array([0, 0.5, 0.25, 0.25, 0.75])
    covariance = np.diag([1, *mean[1:]])
    covariance[1:4, 1:4] -= np.outer(mean[1:4], mean[1:4])
    covariance[4, 4] -= 0.75**2
    plan = plan_draws(columns, np.arange(5) > 0, mean, covariance, 1000)
    values = np.array(list(drawn(plan, np.zeros((1, 1)))))[..., 0]
    assert set(values.ravel()) == {0, 1}
    assert (values[:, :3].sum(axis=1) == 1).all()
    np.testing.assert_array_equal(values.mean(axis=0), mean[1:])
