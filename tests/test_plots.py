import io
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest

import fedquantile as fq
from fedquantile import plots

ODD = r"$\frac{ <b>&$"


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fitted():
    """Three sites, of which one has an odd name and lacks a column."""
    rng = np.random.default_rng(0)
    model, summaries = fq.FederatedQuantileRegressor(), []
    for site in ("north", "south", ODD):
        X = pd.DataFrame(rng.normal(size=(150, 2)), columns=[ODD, "age"])
        y = X.sum(axis=1) + rng.normal(size=150)
        summaries.append(model.summarize(X[[ODD]] if site == ODD else X, y, site=site))
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        return model.combine(summaries), summaries


def line(ax, label):
    return next(line for line in ax.lines if line.get_label() == label)


def svg_of(ax):
    svg = io.StringIO()
    with plt.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg, format="svg")
    return svg.getvalue()


def test_coefficients_draws_the_table_on_the_given_axes(fitted):
    model, ax = fitted[0], plt.subplots()[1]
    assert plots.coefficients(model, "age", confidence_level=0.8, compare=model, ax=ax) is ax
    table = model.coef_table(0.8).query("term == 'age'")
    for label in ("estimate", "comparison"):
        np.testing.assert_allclose(line(ax, label).get_xydata(), table[["quantile", "estimate"]])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert (band.min(), band.max()) == (table["lower"].min(), table["upper"].max())


def test_the_forest_tells_sites_that_lack_columns_from_the_rest(fitted):
    ax = plots.forest(fitted[0], ODD, quantile=0.9)
    slopes = fitted[0].site_slopes().query("term == @ODD and quantile == 0.9").set_index("site")
    full, fewer = (line(ax, f"site, {kind} columns").get_xdata() for kind in ("all", "fewer"))
    np.testing.assert_allclose(full, slopes["own_estimate"][["north", "south"]])
    np.testing.assert_allclose(fewer, slopes["own_estimate"][ODD])
    np.testing.assert_allclose(line(ax, "expected").get_xdata(), slopes["estimate"][ODD])


@pytest.mark.parametrize("source", [0, 1], ids=["model", "summaries"])
def test_the_map_marks_the_absent_column(fitted, source):
    ax = plots.column_map(fitted[source])
    ((column, row),) = line(ax, "not held").get_xydata().astype(int)
    assert ax.get_xticklabels()[column].get_text() == "age"
    assert "frac" in ax.get_yticklabels()[row].get_text()


@pytest.mark.parametrize("plot", [plots.coefficients, plots.forest, plots.column_map])
def test_names_stay_text(fitted, plot):
    assert r"$\frac{ &lt;b&gt;&amp;$" in svg_of(plot(fitted[0]))


def test_intervals_mark_the_misses_and_survive_infinite_bounds():
    bounds = np.array([[0, 2], [-np.inf, np.inf], [1, 3]], float)
    ax = plots.intervals(
        [1, 9, 5], [1, 0, 2], np.stack([0 * bounds[[0, 0, 0]], bounds], 2), level_index=1
    )
    assert line(ax, "outside").get_xydata().tolist() == [[3, 5]]
    assert line(ax, "inside").get_ydata().tolist() == [9, 1]
    assert np.isfinite(ax.get_ylim()).all()


def test_many_intervals_are_thinned_and_say_so():
    y = np.arange(5000.0)
    ax = plots.intervals(y, y, np.column_stack([y - 1, y + 1]))
    assert "200 of 5,000 rows" in ax.get_xlabel()


def test_coverage_has_exact_intervals_and_the_nominal_line():
    sets = np.array([[True, False]] * 10)
    ax = plots.coverage(
        list("aaaaaaabbb"), sets, ["x"] * 10, confidence_level=0.8, classes=["a", "b"]
    )
    assert line(ax, "observed").get_xdata().tolist() == [0.7]
    assert line(ax, "nominal 80%").get_xdata() == [0.8, 0.8]
    bar = ax.collections[0].get_segments()[0][:, 0]
    np.testing.assert_allclose(bar, binomtest(7, 10).proportion_ci())


def test_fifty_groups_have_names_that_do_not_overlap():
    groups = np.repeat([f"hospital {j}" for j in range(50)], 4)
    ax = plots.coverage(np.zeros(200), np.tile([-1, 1], (200, 1)), groups, confidence_level=0.9)
    ax.figure.canvas.draw()
    labels = ax.get_yticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert len(boxes) == 50 and labels[0].get_fontsize() >= 8
    assert all(boxes[j].y0 >= boxes[j + 1].y1 for j in range(49))


def test_borrowing_shows_relative_changes_and_names_unbounded_groups():
    alone = np.array([[-2, 2], [-2, 2], [-np.inf, np.inf], [-2, 2]])
    borrowed = np.tile([-1, 1], (4, 1))
    ax = plots.borrowing([0, 2, 0, 0], alone, borrowed, confidence_level=0.8, by=list("aabb"))
    np.testing.assert_allclose(line(ax, "width").get_xdata(), [-0.5, np.nan])
    # Scores of 2 and 2 + 10·1, against 4 and 4.
    np.testing.assert_allclose(line(ax, "interval score").get_xdata(), [0.75, np.nan])
    assert [text.xy[1] for text in ax.texts if "unbounded" in text.get_text()] == [1]


def test_borrowing_compares_the_sizes_of_sets():
    ax = plots.borrowing(
        ["a", "b"], np.ones((2, 2), bool), np.eye(2, dtype=bool), confidence_level=0.9
    )
    assert line(ax, "set size").get_xdata().tolist() == [-0.5]


def test_source_weights_are_the_predictors():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(300, 1)), rng.normal(size=300)
    cp = fq.PersonalizedConformalRegressor()
    with warnings.catch_warnings(action="ignore", category=fq.FedQuantileWarning):
        source = cp.summarize(X[:200], y[:200], site=ODD, predictions=np.zeros(200))
        cp.fit(X[200:], y[200:], sources=[source], site="north", predictions=np.zeros(100))
    widths = [bar.get_width() for bar in plots.source_weights(cp).patches]
    assert widths == cp.source_weights_.loc[0, ["predictor_weight", "score_weight"]].tolist()
    cp.fit(X, y, predictions=np.zeros(300))
    with pytest.raises(fq.InputError, match="no sources"):
        plots.source_weights(cp)


def test_refusals_open_no_figure(fitted):
    model, bounds = fitted[0], np.array([[0.0, 1.0]])
    calls = {
        "no term 'height'": lambda: plots.coefficients(model, "height"),
        "no term 'Intercept'": lambda: plots.forest(model, "Intercept"),
        "no quantile 0.3": lambda: plots.forest(model, quantile=0.3),
        "has site_slopes": lambda: plots.forest(fq.QuantileRegressor()),
        "no level_index=1": lambda: plots.intervals([0], [0], bounds, level_index=1),
        "point has missing": lambda: plots.intervals([0], [np.nan], bounds),
        "one number": lambda: plots.coverage([0], bounds, ["a"], confidence_level=[0.8, 0.9]),
        "same rows": lambda: plots.borrowing([0], bounds, bounds[[0, 0]], confidence_level=0.9),
    }
    for message, call in calls.items():
        with pytest.raises(fq.InputError, match=message):
            call()
    assert not plt.get_fignums()


def test_the_forest_shows_how_the_sites_differ(fitted):
    ax = plots.forest(fitted[0], ODD, quantile=0.9)
    row = fitted[0].heterogeneity().query("term == @ODD and quantile == 0.9").iloc[0]
    assert f"I² = {row.i_squared:.0%}" in ax.get_xlabel()
    assert ax.get_yticklabels()[-1].get_text() == "A new site"
    (low, _), (high, _) = ax.collections[-2].get_segments()[0]
    assert row.new_site_lower <= low < row["mean"] < high <= row.new_site_upper
