"""All sites' steps on one machine, each through the policy and the bytes of a real release."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from joblib import delayed

from fedquantile.errors import InputError, PolicyError
from fedquantile.estimators.notes import Note, recorded
from fedquantile.estimators.parallel import in_order
from fedquantile.exchange.policy import Policy
from fedquantile.exchange.screen import SiteData, screen
from fedquantile.exchange.summary import Summary, summarize_site
from fedquantile.quantile.site_fit import quantile_part
from fedquantile.schema.study import Study
from fedquantile.schema.table import Table
from fedquantile.schema.vectors import as_groups, as_outcome, as_weights, rows_by_site


class SiteSettings(NamedTuple):
    """What every site's step needs."""

    quantiles: Sequence[float]
    study: Study | None
    policy: Policy
    keep_rows: bool  # for further rounds


class Outcome(NamedTuple):
    """One site's summary, or why it has none."""

    site: str
    summary: Summary | None
    data: SiteData | None
    notes: list[Note]
    refusal: str | None = None


def summarize_all(
    table: Table,
    y: Any,
    sites: Any,
    weights: Any,
    groups: Any,
    *,
    settings: SiteSettings,
    n_jobs: Any,
) -> list[Outcome]:
    """Each site's outcome, sorted by name. Warnings are held back as notes."""
    n = table.n_rows
    if n == 0:
        raise InputError("X has no rows.")
    vectors = as_outcome(y, n), as_weights(weights, n), as_groups(groups, n)
    by_site = rows_by_site(sites, n)

    def tasks() -> Iterator[Any]:
        for site, rows in by_site.items():
            taken = [None if vector is None else vector[rows] for vector in vectors]
            yield delayed(_one)(site, table.take(rows), *taken, settings)

    return list(in_order(tasks(), len(by_site), n_jobs))


def _one(
    site: str, table: Table, y: Any, weights: Any, groups: Any, settings: SiteSettings
) -> Outcome:
    try:
        with recorded() as notes:
            data = screen(
                table,
                y,
                site=site,
                study=settings.study,
                policy=settings.policy,
                sample_weight=weights,
                groups=groups,
            )
            summary = summarize_site(data, quantile=quantile_part(data, settings.quantiles))
    except PolicyError as error:
        note = Note(f"Site {site!r} is left out. {error}", "DisclosureWarning")
        return Outcome(site, None, None, [note], str(error))
    return Outcome(site, summary, data if settings.keep_rows else None, notes)
