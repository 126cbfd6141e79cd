"""A step at each site of one table, in several processes, with the same bits as in one."""

from collections.abc import Callable, Iterator, Mapping
from numbers import Integral
from typing import Any, TypeVar

from joblib import Parallel, delayed, effective_n_jobs, parallel_config
from msgspec.structs import replace
from threadpoolctl import threadpool_limits

from fedquantile.arrays import Ints
from fedquantile.errors import InputError, PolicyError
from fedquantile.notes import Note, at_commands, either, is_at_commands, recorded
from fedquantile.tables.rows import Rows

T = TypeVar("T")


def each_site(
    step: Callable[..., T], rows: Rows, sites: Mapping[str, Ints], n_jobs: Any, *more: Any
) -> Iterator[tuple[str, T | PolicyError, list[Note]]]:
    """Each site's name, its `step(its rows, its name, *more)` or its refusal, and its notes."""
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise InputError(
            f"{either('n_jobs', '--n-jobs')} must be a number of processes, or -1 for all; got "
            f"{n_jobs!r}."
        )
    tasks = (
        delayed(_at_site)(is_at_commands(), step, rows.take(at), site, *more)
        for site, at in sites.items()
    )
    # One BLAS thread in either case, so that sums are taken in the same order.
    with threadpool_limits(1), parallel_config("loky", inner_max_num_threads=1):
        jobs = min(int(effective_n_jobs(n_jobs)), len(sites))
        # `more` may be every site's summary, and is sent once for each batch.
        yield from Parallel(jobs, batch_size=len(sites) // (5 * jobs) + 1, return_as="generator")(
            tasks
        )


def _at_site(
    commands: bool, step: Callable[..., T], rows: Rows, site: str, *more: Any
) -> tuple[str, T | PolicyError, list[Note]]:
    with at_commands(commands), recorded() as notes:
        try:
            outcome: T | PolicyError = step(rows, site, *more)
        except PolicyError as error:
            outcome = error
    return site, outcome, [replace(note, site=site) for note in notes]


def summarize_sites(
    step: Callable[..., T],
    rows: Rows,
    sites: Mapping[str, Ints],
    n_jobs: Any,
    *more: Any,
    done: Callable[[str], None] = lambda site: None,
) -> tuple[dict[str, T], dict[str, str], list[Note]]:
    """Each site's result, why any other has none, and all their notes."""
    results, refused, notes = {}, {}, []
    for site, outcome, raised in each_site(step, rows, sites, n_jobs, *more):
        done(site)
        notes += raised
        if isinstance(outcome, PolicyError):
            refused[site] = str(outcome)
        else:
            results[site] = outcome
    if not results:
        raise PolicyError(f"No site can take part. {next(iter(refused.values()))}")
    return results, refused, notes


def refusal_notes(refused: Mapping[str, str]) -> list[Note]:
    return [
        Note(f"Site {site!r} is left out. {why}", "DisclosureWarning", site, "refused")
        for site, why in refused.items()
    ]
