"""The demo's results, in two screens."""

import pandas as pd

from fedquantile.cli.results import show_holdouts
from fedquantile.cli.terminal import heading, say, show_table
from fedquantile.steps.run import RunResult
from fedquantile.study.column import subgroup_text
from fedquantile.views.rounding import with_error
from fedquantile.views.wording import centile


def show_demo(result: RunResult) -> None:
    assert result.model is not None and result.pooled is not None
    study, (exposure,) = result.study, result.study.exposures
    say()
    say(result.simulated)
    heading(f"An analysis plan, from one file for each of {len(result.summaries)} sites")
    for model in study.models:
        where = subgroup_text(model.where, study.columns)
        say(f"{model.name}: {model.formula}{f', where {where}' if where else ''}")
    keys = ["model", "quantile", "term"]
    both = result.model.coef_table().merge(result.pooled, on=keys, suffixes=("", "_pooled"))
    heading(f"The slope of {exposure} from the summaries, and from the pooled rows")
    own = both[both["term"] == exposure]
    lines = [
        [name, *cells]
        for model, part in own.groupby("model", sort=False)
        for name, cells in ((model, _slopes(part, "")), ("  pooled", _slopes(part, "_pooled")))
    ]
    show_table(["model", *map(centile, study.quantiles)], lines)
    distance = (both["estimate"] - both["estimate_pooled"]).abs() / both["std_error_pooled"]
    say(
        f"Half of all {len(both)} slopes lie within {distance.median():.1f} standard errors of the "
        f"pooled ones, and all within {distance.max():.1f}."
    )
    show_holdouts(result)
    say()
    say(
        f"The report has Table 1, the curve of the spline, a paragraph of methods and the "
        f"{len(result.warnings)} warnings that these real rows raise."
    )


def _slopes(part: pd.DataFrame, suffix: str) -> list[str]:
    return list(map(with_error, part[f"estimate{suffix}"], part[f"std_error{suffix}"]))
