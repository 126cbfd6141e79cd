"""Fit a source's score model; reject unsuitable sources at the target."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from fedquantile.conformal.rules import IntervalRule, Rule
from fedquantile.conformal.score_model.additive import make_basis
from fedquantile.conformal.score_model.inputs import fit_inputs, pulled_in
from fedquantile.conformal.score_model.localizer import form_of
from fedquantile.conformal.score_model.location_scale import fit_location_scale, typical_size
from fedquantile.data.rows import Rows
from fedquantile.errors import PolicyError
from fedquantile.release.messages.conformal import ConformalPart
from fedquantile.release.messages.summary import Summary
from fedquantile.release.policy import parameter_budget
from fedquantile.release.rules import coded_columns
from fedquantile.release.screen import ScreenedRows

_MAX_SIZE_RATIO = 6.0
_UNITS_RATIO = 1.9
_UNITS_AGREEMENT = 0.35


class Objection(NamedTuple):
    reason: str
    grave: bool = True  # it deserves a warning, not just a note


class _Skill(NamedTuple):
    """A correlation on Fisher's scale, with its standard error."""

    z: float
    error: float

    @classmethod
    def of(cls, correlation: float, rows: int) -> "_Skill":
        return cls(float(np.arctanh(np.clip(correlation, -0.99, 0.99))), max(rows - 3, 1) ** -0.5)

    def is_nil(self, rows: int) -> bool:
        return bool(self.z < max(2.3 / np.sqrt(rows), 0.05))

    def is_clearly_below(self, other: "_Skill") -> bool:
        return bool(other.z - max(self.z, 0) > 3 * np.hypot(self.error, other.error))


def conformal_part(data: ScreenedRows, rule: Rule, score: str, sample: Rows) -> ConformalPart:
    """The model of a source's scores. `sample` holds `data`'s rows, or a random part of them."""
    budget = parameter_budget(data.policy, len(sample.y))
    if budget < 2:
        raise PolicyError(
            f"Site {data.site!r} has too few rows for even a mean and a spread under its policy "
            "(max_parameters_per_row). Add rows."
        )
    derived, scores = rule.derived(sample.predicted), rule.scores(sample.y, sample.predicted)
    form = form_of(rule, sample.predicted)
    if not typical_size(pulled_in(scores), form):
        # A few rows' errors are all that there is, and a model of them would give them away.
        scores = pulled_in(scores)
    inputs = fit_inputs(sample.table, data.table.columns, derived, data.policy.min_cell)
    basis = make_basis(inputs.rows(sample.table, derived), sample.groups)
    # Half each, so that the location and the scale keep the limit even together.
    fit = fit_location_scale(inputs, basis, scores, form, budget=budget / 2)
    model = fit.model
    if budget < 4:
        model = replace(model, shape=replace(model.shape, skew=0.0, tail=0.0))
    cells = (int(np.bincount(codes).min()) for codes in coded_columns(sample.table).values())
    return ConformalPart(
        score=score,
        derived=inputs.derived,
        centre=inputs.centre,
        spread=inputs.spread,
        model=model,
        size=typical_size(scores, form),
        skill=round(rule.skill(sample.y, sample.predicted), 2),
        parameters=max(fit.parameters, 4.0 if budget >= 4 else 2.0),
        fewest_rows=max(min(cells, default=len(scores)), data.policy.min_cell),
    )


def objections(
    sources: Sequence[Summary], rule: Rule, score: str, sample: Rows
) -> dict[str, Objection]:
    """The sources whose scores cannot stand for the target's."""
    size = typical_size(rule.scores(sample.y, sample.predicted), rule.form)
    skill = _Skill.of(rule.skill(sample.y, sample.predicted), len(sample.y))
    found = {}
    for source in sources:
        part = source.conformal
        assert part is not None
        ratio = part.size / size if size and isinstance(rule, IntervalRule) else 1.0
        theirs = _Skill.of(part.skill, source.rows.used)
        if part.score != score:
            reason = f"its score is {part.score!r}, and the target's is {score!r}"
            found[source.site] = Objection(reason)
        elif not 1 / _MAX_SIZE_RATIO < ratio < _MAX_SIZE_RATIO or _rescaled(source, sample, ratio):
            found[source.site] = Objection(
                f"its errors are {ratio:.3g} times the target's: its outcome may be in other "
                "units, or noise"
            )
        elif theirs.is_nil(source.rows.used) and theirs.is_clearly_below(skill):
            # A real site with a weak signal is no fault: warn only if it is far behind for sure.
            grave = 2 * (theirs.z + 2 * theirs.error) < skill.z - 2 * skill.error
            reason = "its predictions hardly follow its outcome" + ", which may be noise" * grave
            found[source.site] = Objection(reason, grave)
    return found


def _rescaled(source: Summary, sample: Rows, ratio: float) -> bool:
    """Whether errors, spread and mean all differ by one factor, as pounds do from kilograms."""
    mean, spread = source.moments.outcome_mean, source.moments.outcome_spread
    if mean is None or spread is None or 1 / _UNITS_RATIO < ratio < _UNITS_RATIO:
        return False
    with np.errstate(all="ignore"):
        factors = np.log([ratio, mean / sample.y.mean(), spread / sample.y.std()])
    return bool(abs(mean) > spread and np.ptp(factors) < _UNITS_AGREEMENT)
