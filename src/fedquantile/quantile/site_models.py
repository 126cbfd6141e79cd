"""A site's step for the coefficients: a fit of each model of the plan."""

from collections.abc import Sequence
from typing import Any

from fedquantile.disclosure.messages.quantile import MAX_QUANTILES, QuantilePart
from fedquantile.disclosure.screen import ScreenedRows
from fedquantile.disclosure.site import Site
from fedquantile.errors import DataWarning, DisclosureWarning, InputError, PolicyError, SolverError
from fedquantile.notes import warn
from fedquantile.quantile.censored.site import censored_part
from fedquantile.quantile.ensemble.site_fit import quantile_part
from fedquantile.tables.models import LacksColumn


def site_part(data: ScreenedRows, quantiles: Sequence[float]) -> QuantilePart:
    """One model's fit, of times that may be censored or of any other outcome."""
    if len(quantiles) > MAX_QUANTILES:
        raise InputError(f"Ask for at most {MAX_QUANTILES} quantiles.")
    return (quantile_part if data.event is None else censored_part)(data, quantiles)


def coefficient_parts(door: Site) -> dict[str, Any]:
    """The door's arguments for a summary with coefficients, or a refusal if there are none."""
    quantiles = {model.name: model.quantiles for model in door.plan}
    fits: dict[str, QuantilePart] = {}
    errors: list[Exception] = list(door.models.refusals.values())
    for name, model in door.models.rows.items():
        try:
            fits[name] = site_part(model.data, quantiles[name])
        except (InputError, SolverError) as error:
            errors.append(error)
            category = DisclosureWarning if isinstance(error, PolicyError) else DataWarning
            if len(door.plan) > 1:
                warn(
                    category,
                    f"Model {name!r} is left out. {error}",
                    site=door.data.site,
                    topic=f"left out {name}",
                )
    if not fits and isinstance(errors[0], LacksColumn):
        raise PolicyError(f"Site {door.data.site!r} has no model to release. {errors[0]}")
    if not fits:
        raise errors[0]
    return {"fits": fits}
