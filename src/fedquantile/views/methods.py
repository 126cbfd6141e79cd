"""A paragraph on the methods, for a manuscript."""

from collections.abc import Iterator, Mapping, Sequence

from fedquantile._version import __version__
from fedquantile.document import Block, Text
from fedquantile.errors import quoted
from fedquantile.quantile.model import ModelState
from fedquantile.study.names import level_text
from fedquantile.views import times
from fedquantile.views.inputs import ReportInputs
from fedquantile.views.wording import effect_label, outcome_name, subgroup
from fedquantile.wording import centile, counted, listed


def blocks(inputs: ReportInputs) -> Iterator[Block]:
    if states := inputs.states:
        models = (_model(inputs, state) for state in states)
        yield Text(" ".join([*_design(inputs), *models, *_estimation(states)]))


def _design(inputs: ReportInputs) -> Iterator[str]:
    releases = {one.site: one for state in inputs.states for one in state.releases}
    families = listed(list(dict.fromkeys(state.family for state in inputs.states)))
    yield (
        f"We used {families} regression across {counted(len(releases), 'site')} without pooling "
        f"their rows (fedquantile {__version__})."
    )
    for reason, names in _by_reason(inputs.absent).items():
        yield f"{counted(len(names), 'further site')} took no part ({quoted(names)}). {reason}"
    if giving := [one for one in releases.values() if one.items]:
        fits = sum("models" in one.parts for one in giving)
        yield (
            f"{counted(len(giving), 'site')} released a summary, with no count of fewer than "
            f"{min(one.policy.min_cell for one in giving)} people. The site's own fit, with the "
            f"means and covariances of its variables, was in {fits or 'none'} of them."
        )
    if any(one.noise for one in giving):
        yield (
            "To protect individuals, each person had a secret random weight in those figures and "
            "counts were rounded at random."
        ) + " The standard errors include this noise." * all(s.rounds == 1 for s in inputs.states)
    if small := {one.site for one in inputs.releases if not one.rows.used} - {*inputs.absent}:
        yield f"{counted(len(small), 'smaller site')} sent only sealed sums."
    counts = {"no outcome": "no_outcome", "a weight of zero": "zero_weight"}
    for reason, field in counts.items():
        each = ((getattr(one.rows, field), one.policy.min_cell) for one in inputs.releases)
        if count := sum(n for n, cell in each if n >= cell):
            yield f"By the sites' summaries, about {count:,} rows had {reason} and were excluded."
    if inputs.description:
        yield "The characteristics of all sites together are exact totals."


def _by_reason(absent: Mapping[str, str]) -> dict[str, list[str]]:
    return {why: [site for site in absent if absent[site] == why] for why in absent.values()}


def _model(inputs: ReportInputs, state: ModelState) -> str:
    quantiles = sorted(state.result.quantiles.tolist())
    which = (
        listed(list(map(centile, quantiles)))
        if len(quantiles) < 10
        else f"{len(quantiles)} quantiles"
    )
    if 1 < len(quantiles) < 10:
        which = which.replace("median", "50th").replace(" centile", "") + " centiles"
    which = {"quantile": which, "linear": "mean", "logistic": "log odds"}[state.family]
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
    where = f" where {subgroup(state)}" if subgroup(state) else ""
    left_out = {site: why for site, why in state.left_out.items() if site not in inputs.absent}
    if state.left_side and state.study and {*state.left_side.columns} != {state.study.outcome}:
        where += ", without any rows that lacked this outcome"
    return (
        f"{f'The model {state.name!r}' if state.name else 'The model'} related the {which} of "
        f"{outcome_name(state, transformed=True)} to {listed(parts)}, in {state.rests_on}{where}."
    ) + "".join(
        f" It left out {counted(len(names), 'site')} ({quoted(names)}). {reason}"
        for reason, names in _by_reason(left_out).items()
    )


def _estimation(states: Sequence[ModelState]) -> Iterator[str]:
    results = [state.result for state in states]
    if any(result.between_sites is not None for result in results):
        yield "Each site had its own intercept, and slopes varied at random between sites."
    elif all(state.site_intercepts for state in states):
        yield "Each site had its own intercept, and slopes were common to all sites."
    elif own := [repr(state.name) for state in states if state.site_intercepts]:
        yield f"Each site had its own intercept in {listed(own)}, and otherwise all shared one."
    else:
        yield "The intercept and slopes were common to all sites."
    if any(state.family == "quantile" and state.method != "exact" for state in states):
        yield (
            "The quantiles' check loss was smoothed with a narrow normal kernel, so tied outcomes "
            "were treated as if slightly jittered."
        )
    yield from times.methods(states)
    if (rounds := max(state.rounds for state in states)) == 1:
        yield "The sites' fits were combined in one round, as a weighted mean."
        if any(state.censored for state in states):
            yield "No site was weighted as if its times varied less than the sites' mean."
        elif any(result.reweighting for result in results):
            yield "Where the sites' slopes differed, they were weighted as in a pooled fit."
    else:
        yield (
            f"In {counted(rounds - 1, 'further exchange')} the sites sent sums under masks that "
            "cancel only in the total over sites, from which Newton's method gave the fit to "
            "their pooled rows."
        )
        if shares := [
            one.noise[:, 1:].max(initial=0)
            for one in results
            if one.noise is not None and one.noise.any()
        ]:
            yield (
                f"Noise in those totals made up at most {max(*shares, 0.01):.0%} of any "
                "slope's variance, and is included in it. Anyone in a level of only a few people "
                "at all sites together was left out of them."
            )
    if any(len(site.held) < len(one.varying) for one in results for site in one.sites):
        yield (
            "A site that lacked a variable contributed through the covariance of the variables at "
            "the other sites, which was assumed to hold there too."
        )
    if any(result.restored for result in results):
        yield "Differences between quantiles were corrected for the noise of lacking variables."
    counts = [state.rows for state in states]
    if any(one.imputed for one in counts):
        yield (
            "Missing values were imputed within each site by chained equations, assuming that "
            "they were missing at random, and the standard errors allow for it by Rubin's rules."
        )
    if any(one.incomplete for one in counts):
        yield "Rows with a missing value were excluded" + (
            " at sites where they were few." if any(one.imputed for one in counts) else "."
        )
    if (study := states[0].study) is not None and study.weight:
        yield f"Rows were weighted by {study.weight}."
    if study is not None and (
        design := [
            f"{k} ({v})" for k, v in (("strata", study.strata), ("clusters", study.cluster)) if v
        ]
    ):
        yield f"The survey's {listed(design)} were allowed for by linearisation."
    errors = dict.fromkeys(part for one in results for part in one.errors.split("; "))
    yield (
        f"Standard errors: {'; '.join(errors)}. "
        "Intervals are 95% Wald intervals, joint tests are Wald F tests, and neither is adjusted "
        "for multiple comparisons."
    )
