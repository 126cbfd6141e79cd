import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fedquantile.tables.splits import MOST_ROWS, learning_rows, make_folds


@given(st.lists(st.integers(0, 12), min_size=2, max_size=60).map(np.array))
def test_each_row_is_held_out_once_with_its_group(groups):
    folds = make_folds(len(groups), groups, np.random.default_rng(0))
    assert (folds.sum(axis=0) == 1).all()
    assert folds.any(axis=1).all()
    assert len(folds) > 1
    if len(set(groups)) > 1:
        assert len(set(zip(groups, folds.argmax(axis=0), strict=True))) == len(set(groups))


def test_a_subsample_takes_whole_groups_and_never_leaves_out_only_a_few_rows():
    rng = np.random.default_rng(0)
    chosen = learning_rows(100_000, np.arange(100_000) // 4, rng)
    assert chosen.sum() == MOST_ROWS
    assert set(chosen.reshape(-1, 4).sum(axis=1)) == {0, 4}
    assert learning_rows(MOST_ROWS + 1, None, rng).all()
