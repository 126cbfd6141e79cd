"""A site's step for the coefficients: one fit on all its columns, or one for each model."""

from collections.abc import Sequence
from typing import Any

from fedquantile.data.subgroups import LacksColumn
from fedquantile.errors import DataWarning, DisclosureWarning, InputError, PolicyError, SolverError
from fedquantile.notes import warn
from fedquantile.quantile.censored.site import censored_part
from fedquantile.quantile.ensemble.site_fit import quantile_part
from fedquantile.quantile.settings import ModelSettings
from fedquantile.release.door import Door
from fedquantile.release.messages.quantile import MAX_QUANTILES, QuantilePart
from fedquantile.release.screen import ScreenedRows


def site_part(data: ScreenedRows, quantiles: Sequence[float]) -> QuantilePart:
    """One model's fit, of times that may be censored or of any other outcome."""
    if len(quantiles) > MAX_QUANTILES:
        raise InputError(f"Ask for at most {MAX_QUANTILES} quantiles.")
    return (quantile_part if data.event is None else censored_part)(data, quantiles)


def coefficient_parts(door: Door, settings: ModelSettings) -> dict[str, Any]:
    """The door's arguments for a summary with coefficients, or a refusal if there are none."""
    if not door.has_models:
        return {"quantile": site_part(door.data, settings.quantiles())}
    fits: dict[str, QuantilePart] = {}
    errors: list[Exception] = list(door.models.refusals.values())
    for name, model in door.models.rows.items():
        quantiles: Sequence[float] = settings.for_model(name).quantiles()
        try:
            fits[name] = site_part(model.data, quantiles)
        except (InputError, SolverError) as error:
            errors.append(error)
            category = DisclosureWarning if isinstance(error, PolicyError) else DataWarning
            if settings.has_plan:
                warn(category, f"Model {name!r} is left out. {error}")
    if not fits and isinstance(errors[0], LacksColumn):
        raise PolicyError(f"Site {door.data.site!r} has no model to release. {errors[0]}")
    if not fits:
        raise errors[0]
    return {"fits": fits}
