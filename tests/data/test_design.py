import numpy as np

from fedquantile import Column
from fedquantile.data.design import ABSENT, UNSEEN, Design, fill_cells

ARM, SEX = Column("arm", "categorical", ("a", "b", "c")), Column("sex", "categorical", ("f", "m"))
AGE = Column("age")


def test_terms_match_by_name_type_and_level():
    theirs = Design([Column("SEX"), Column("Age"), Column("arm", "categorical", ("a", "C"))], True)
    assert Design([ARM, SEX, AGE]).positions_in(theirs).tolist() == [
        *(UNSEEN, UNSEEN, 2),
        *(ABSENT, ABSENT),
        1,
    ]


def test_a_cell_is_filled_by_least_squares_on_the_others():
    X = np.random.default_rng(0).normal(size=(50, 3)) @ [[1, 1, 2], [0, 1, 1], [0, 0, 1]] + 5
    given = np.c_[np.ones(50), X[:, :2]]
    expected = given @ np.linalg.lstsq(given, X[:, 2])[0]
    filled = fill_cells(X * [1, 1, np.nan], X.mean(axis=0), np.cov(X.T))
    np.testing.assert_allclose(filled[:, 2], expected)
