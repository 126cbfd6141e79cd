"""The two ends of the one round: a source's part, and the target's first look at it."""

import numpy as np
from msgspec.structs import replace

from fedquantile.conformal.additive import make_basis
from fedquantile.conformal.inputs import fit_inputs
from fedquantile.conformal.localizer import Sample, form_of
from fedquantile.conformal.location_scale import fit_location_scale, typical_size
from fedquantile.conformal.rules import IntervalRule, Rule
from fedquantile.errors import PolicyError
from fedquantile.exchange.conformal_part import ConformalPart
from fedquantile.exchange.policy import parameter_budget
from fedquantile.exchange.rules import coded_columns
from fedquantile.exchange.screen import SiteData
from fedquantile.exchange.summary import Summary

_MAX_SIZE_RATIO = 6.0
_UNITS_RATIO = 1.9
_UNITS_AGREEMENT = 0.35


def conformal_part(data: SiteData, rule: Rule, score: str, sample: Sample) -> ConformalPart:
    """The model of a source's scores. `sample` holds `data`'s rows, or a random part of them."""
    budget = parameter_budget(data.policy, len(sample.y))
    if budget < 2:
        raise PolicyError(
            f"Site {data.site!r} has too few rows for even a level and a spread under its policy "
            "(max_parameters_per_row). Add rows."
        )
    hints, scores = rule.hints(sample.predicted), rule.scores(sample.y, sample.predicted)
    form = form_of(rule, sample.predicted)
    inputs = fit_inputs(sample.table, data.table.columns, hints, data.policy.min_cell)
    basis = make_basis(inputs.rows(sample.table, hints), sample.groups)
    # Half each, so that the location and the scale keep the limit even together.
    fit = fit_location_scale(inputs, basis, scores, form, budget=budget / 2)
    model = fit.model
    if budget < 4:
        model = replace(model, shape=replace(model.shape, skew=0.0, tail=0.0))
    cells = (int(np.bincount(codes).min()) for codes in coded_columns(sample.table).values())
    return ConformalPart(
        score=score,
        hints=inputs.hints,
        centre=inputs.centre,
        spread=inputs.spread,
        model=model,
        size=typical_size(scores, form),
        skill=round(rule.skill(sample.y, sample.predicted), 2),
        parameters=max(fit.parameters, 4.0 if budget >= 4 else 2.0),
        fewest_rows=max(min(cells, default=len(scores)), data.policy.min_cell),
    )


def objections(sources: list[Summary], rule: Rule, score: str, sample: Sample) -> dict[str, str]:
    """The sources whose scores cannot stand for the target's, each with the reason."""
    size = typical_size(rule.scores(sample.y, sample.predicted), rule.form)
    skill = rule.skill(sample.y, sample.predicted)
    found = {}
    for source in sources:
        part = source.conformal
        assert part is not None
        ratio = part.size / size if size and isinstance(rule, IntervalRule) else 1.0
        if part.score != score:
            found[source.site] = f"its score is {part.score!r}, and the target's is {score!r}"
        elif not 1 / _MAX_SIZE_RATIO < ratio < _MAX_SIZE_RATIO or _rescaled(source, sample, ratio):
            found[source.site] = (
                f"its errors are {ratio:.3g} times the target's: its outcome may be in other "
                "units, or noise"
            )
        elif _is_noise(part.skill, source.rows.used, skill, len(sample.y)):
            found[source.site] = "its predictions hardly follow its outcome, which may be noise"
    return found


def _rescaled(source: Summary, sample: Sample, ratio: float) -> bool:
    """Whether errors, spread and mean all differ by one factor, as pounds do from kilograms."""
    mean, spread = source.moments.outcome_mean, source.moments.outcome_spread
    if mean is None or spread is None or 1 / _UNITS_RATIO < ratio < _UNITS_RATIO:
        return False
    with np.errstate(all="ignore"):
        factors = np.log([ratio, mean / sample.y.mean(), spread / sample.y.std()])
    return bool(abs(mean) > spread and np.ptp(factors) < _UNITS_AGREEMENT)


def _is_noise(skill: float, rows: int, target_skill: float, target_rows: int) -> bool:
    """Whether the source's skill is as good as none, and clearly less than the target's."""
    error = np.sqrt(1 / max(rows - 3, 1) + 1 / max(target_rows - 3, 1))
    theirs, ours = np.arctanh(np.clip([skill, target_skill], -0.99, 0.99))
    return bool(theirs < max(2.3 / np.sqrt(rows), 0.05) and ours - max(theirs, 0) > 3 * error)
