"""A paragraph on the methods, for a manuscript."""

from collections.abc import Iterator, Sequence

from fedquantile._version import __version__
from fedquantile.disclosure.sheet import order_statistics
from fedquantile.document import Block, Text
from fedquantile.quantile.model import ModelState
from fedquantile.study.names import level_text
from fedquantile.views import times
from fedquantile.views.inputs import ReportInputs
from fedquantile.views.wording import effect_label, outcome_name, subgroup
from fedquantile.wording import centile, counted, listed


def blocks(inputs: ReportInputs) -> Iterator[Block]:
    if states := inputs.states:
        yield Text(" ".join([*_design(inputs), *map(_model, states), *_estimation(states)]))


def _design(inputs: ReportInputs) -> Iterator[str]:
    sites = len({release.site for state in inputs.states for release in state.releases})
    yield (
        f"We used quantile regression across {counted(sites, 'site')} without pooling their rows "
        f"(fedquantile {__version__})."
    )
    if absent := inputs.absent:
        yield f"{counted(len(absent), 'further site')} could not take part."
    releases = [release for state in inputs.states for release in state.releases]
    fit = "fit" if any(order_statistics(one.items) for one in releases) else "smoothed fit"
    yield (
        f"Each site released the means and covariances of its variables and its own {fit}, with "
        f"no category of fewer than {min(one.policy.min_cell for one in releases)} people."
    )


def _model(state: ModelState) -> str:
    quantiles = sorted(state.result.quantiles.tolist())
    which = (
        listed(list(map(centile, quantiles)))
        if len(quantiles) < 10
        else f"{len(quantiles)} quantiles"
    )
    which = which.replace(" centile,", ",") if 0.5 not in quantiles else which
    terms, parts = state.formula.terms, []
    for effect in terms.effects:
        label, spline = effect_label(state, effect), effect[0]
        if len(effect) == 1 and spline.knots:
            low, *knots, high = map(level_text, spline.knots)
            label = label.removesuffix("(spline)") + (
                f"(a natural cubic spline with knots at {listed(knots)}, and boundary knots at "
                f"{low} and {high})"
            )
        parts.append(label)
    rows = counted(sum(release.rows.used for release in state.releases), "row")
    rows += f" at {counted(len(state.releases), 'site')}"
    where = f" where {subgroup(state)}" if subgroup(state) else ""
    return (
        f"{f'The model {state.name!r}' if state.name else 'The model'} related the {which} of "
        f"{outcome_name(state, transformed=True)} to {listed(parts)}, in {rows}{where}."
    )


def _estimation(states: Sequence[ModelState]) -> Iterator[str]:
    results = [state.result for state in states]
    if any(result.between_sites is not None for result in results):
        yield "Each site had its own intercept, and slopes varied at random between sites."
    else:
        yield "Each site had its own intercept, and slopes were common to all sites."
    yield from times.methods(states)
    if (rounds := max(state.rounds for state in states)) == 1:
        yield "The sites' fits were combined in one round, as a weighted mean."
        if any(state.censored for state in states):
            yield "No site was weighted as if its times varied less than the sites' mean."
        elif any(result.reweighting for result in results):
            yield "Where the sites' slopes differed, they were weighted as in a pooled fit."
    else:
        yield (
            "The sites then released sums of the loss and its gradient, from which the fit to "
            f"their pooled rows was approached in {rounds} rounds in all."
        )
    if any(len(site.held) < len(one.varying) for one in results for site in one.sites):
        yield (
            "A site that lacked a variable contributed through the covariance of the variables at "
            "the other sites, which was assumed to hold there too."
        )
    if any(result.restored for result in results):
        yield "Differences between quantiles were corrected for the noise of lacking variables."
    counts = [release.rows for state in states for release in state.releases]
    if any(one.imputed for one in counts):
        yield (
            "Missing values were imputed within each site by chained equations, assuming that "
            "they were missing at random, and the fits were combined by Rubin's rules."
        )
    if any(one.incomplete for one in counts):
        yield "Rows with a missing value were excluded" + (
            " at sites where they were few." if any(one.imputed for one in counts) else "."
        )
    if (study := states[0].study) is not None and study.weight:
        yield f"Rows were weighted by {study.weight}."
    yield (
        f"Standard errors: {listed(list(dict.fromkeys(one.errors for one in results)))}. "
        "Intervals are 95% Wald intervals, joint tests are Wald F tests, and neither is adjusted "
        "for multiple comparisons."
    )
