"""What a conformal predictor says about itself."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from fedquantile.conformal.censored import Times
from fedquantile.conformal.ranks import conformal_rank
from fedquantile.conformal.state import Calibration, PredictorState
from fedquantile.document import Block, Grid, Heading, Text
from fedquantile.errors import quoted
from fedquantile.wording import counted, rounded

_MOST_SOURCES = 15
_PREDICTORS = {
    "estimator": "the given estimator",
    "predictions": "given predictions",
    "own": "the library's own",
}


def guarantee(state: PredictorState, has_rows: bool) -> str:
    """What is promised, and what is not."""
    region = "label set" if state.labels else "interval"
    calibration = state.calibration
    if calibration is None:
        return "None yet: call conformalize on rows that fit has not seen."
    if calibration.estimated:
        rest = [one for one in state.confidence_levels if one not in calibration.estimated]
        return (
            f"NOT GUARANTEED at {', '.join(map(str, calibration.estimated))}: the site has only "
            f"{counted(state.rows, 'row')} with an outcome. The {region}s are estimated from the "
            "sources, on the assumption that this site differs from them no more than they differ "
            "from each other. They get a guarantee as update adds rows."
        ) + f" At {', '.join(map(str, rest))} it holds already, for exchangeable rows." * bool(rest)
    promise = _promise(state, calibration, region, has_rows)
    if (drift := calibration.drift) is None:
        return promise
    record = ""
    if drift.rows:
        record = (
            f" Since the first change, {drift.covered / drift.rows:.1%} of {drift.rows:,} new rows "
            f"were covered at {max(state.confidence_levels)}."
        )
    return (
        "The rows have drifted, so only the latest of them calibrate. While the drift goes on, no "
        "single row has a guarantee: each update raises the working level if too many new rows "
        f"were missed, which steers coverage in the long run.{record} Once the drift has stopped, "
        f"the following holds approximately, since the rows chose where it ended. {promise}"
    )


def _promise(state: PredictorState, calibration: Calibration, region: str, has_rows: bool) -> str:
    where = "" if state.site is None else f" (site {state.site!r})"
    n, row, chances = calibration.rows, "a new row", ", ".join(map(str, state.confidence_levels))
    if calibration.groups is None:
        condition = f"it and the {n} calibration rows are exchangeable"
        if calibration.assurance is not None:
            condition = f"it and the {n} calibration rows are independent draws from it"
        elif calibration.by is None and calibration.censoring is None:
            ranks = [min(conformal_rank(level, n), n + 1) for level in state.confidence_levels]
            chances = ", ".join(f"{k}/{n + 1}" for k in ranks) + f" (confidence level {chances})"
    else:
        row = "a row of a new group"
        condition = (
            f"that group and the {calibration.groups} calibration groups are exchangeable, as are "
            "the rows within a group. Groups count equally, whatever their size, and a new row of "
            "a group already seen has no guarantee"
        )
    kind, other = "Marginal, finite-sample coverage", "a"
    if calibration.by is not None:
        within = "class" if calibration.column is None else f"level of {calibration.by!r}"
        kind, other = f"Finite-sample coverage within each {within},", "another"
    rows = "The probability is over the calibration rows too"
    if calibration.assurance is not None:
        rows = f"This one calibration reaches that with assurance {calibration.assurance}"
        rows += "" if calibration.by is None else " in each, taken singly"
    seen = "The calibration rows fitted too, but chose nothing (full conformal prediction)"
    if not calibration.full:
        seen = "No model may have seen the calibration rows"
    elif state.has_exact_limits and not has_rows:
        seen += "; without the private rows, the intervals are slightly wider than need be"
    if calibration.cross_fitted:
        return (
            f"Approximate coverage for the target's own population{where}: the {region} of {row} "
            f"holds its outcome with probability about {chances}, if {condition}. The estimator "
            "was cross-fitted on the calibration rows, so this is not a finite-sample guarantee, "
            "and needs a model that one more fold of rows changes little. For a guarantee, give "
            "calibration_share."
        )
    if calibration.censoring is not None:
        return _of_times(
            state, f"{kind} for the target's own population{where}", row, condition, rows
        )
    return (
        f"{kind} for the target's own population{where}: the {region} of {row} holds its outcome "
        f"with probability at least {chances}, if {condition}. {rows}. {seen}. It holds whatever "
        f"the sources sent. Conditional coverage, for given features or {other} subgroup, is only "
        "approximate."
    )


def _of_times(state: PredictorState, kind: str, row: str, condition: str, rows: str) -> str:
    assert state.calibration is not None and isinstance(state.calibrator, Times)
    levels, share = ", ".join(map(str, state.confidence_levels)), state.calibrator.share
    promise = f"at least {levels}, if {condition}. That assumes nothing about the censoring"
    if state.calibration.censoring == "independent":
        kind = kind.replace("finite-sample", "large-sample").replace("Finite", "Large")
        promise = (
            f"about {levels} or more, if {condition}, and if censoring tells nothing of the time "
            "and follows Cox's model in the columns"
        )
    upper = "Too many times are censored for any upper bound"
    if share:
        upper = f"About {share:.0%} of rows can have an upper bound, as few like them are censored"
    return (
        f"{kind}: the bounds of {row} hold its true time to the event with probability {promise}. "
        f"{rows}. No model may have seen the calibration rows. It holds whatever the sources sent. "
        f"{upper}."
        + " The point prediction is of the observed time, which censoring cuts short."
        * (state.uses == "own")
    )


def weights_table(state: PredictorState) -> pd.DataFrame:
    """One row for each source, the most useful first."""
    records = sorted(state.sources, key=lambda r: (-r.predictor_weight - r.score_weight, r.source))
    return pd.DataFrame(
        {
            "source": np.array([r.source for r in records], object),
            "rows": pd.array([r.rows for r in records], "Int64"),
            "predictor_weight": np.array([r.predictor_weight for r in records], float),
            "score_weight": np.array([r.score_weight for r in records], float),
            "note": np.array([r.note for r in records], object),
        }
    )


def verdict(gain: float, error: float) -> str:
    if not abs(gain) > 2 * error:
        return "made no clear difference"
    return "helped" if gain > 0 else "did worse"


def change(measure: str, alone: float, gain: float, error: float) -> str:
    text = (
        f"the {measure} (lower is better) is {rounded(alone, error)} alone and "
        f"{rounded(alone - gain, error)} with borrowing"
    )
    if alone > 0 and np.isfinite(error):
        text += f": a change of {-gain / alone:+.1%}, standard error {error / alone:.1%}"
    return text + "."


def overview(state: PredictorState, has_rows: bool) -> Iterator[Block]:
    """What a fitted predictor shows of itself, wherever it is shown."""
    calibration = state.calibration
    facts = {
        "Method": f"{state.method}, with the {state.score} score",
        "Predictor": _PREDICTORS[state.uses],
        "Rows": f"{state.rows:,} fitting, {f'{calibration.rows:,}' if calibration else 'no'} "
        "calibration",
        "Columns": quoted((column.name for column in state.columns), 30),
        "Classes": ", ".join(map(repr, state.labels)),
        "Bounds": "{:g} to {:g}".format(*state.bounds) * bool(np.isfinite(state.bounds).any()),
        "Disclosure": "The kernel distribution HOLDS ROWS: the fitting rows." * state.holds_rows,
    }
    what = "Label sets" if state.labels else "Prediction intervals"
    yield Heading(what if state.site is None else f"{what} for site {state.site!r}")
    yield Grid([], "nt", [pair for pair in facts.items() if pair[1]])
    yield Text(guarantee(state, has_rows), "Guarantee.")


def weights_blocks(weights: pd.DataFrame) -> Iterator[Block]:
    """Of a `weights_table`."""
    if not len(weights):
        return
    rows = [
        [row.source, f"{row.predictor_weight:.0%}", f"{row.score_weight:.0%}", row.note]
        for row in weights.head(_MOST_SOURCES).itertuples()
    ]
    yield Grid(["Source", "In the prediction", "In the spread", ""], "nfft", rows)
    hidden = len(weights) - len(rows)
    more = f" {counted(hidden, 'lighter source')} not shown." if hidden else ""
    yield Text(f"The site's own rows have the rest of each weight.{more}", small=True)
