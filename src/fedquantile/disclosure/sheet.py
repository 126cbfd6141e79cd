"""What a summary holds and reveals, for the data steward who must approve it.

Every line is computed from the file, so it also judges one that other software wrote or edited.
"""

from collections.abc import Iterator

from msgspec.structs import astuple

from fedquantile.disclosure.messages.summary import Summary, contents
from fedquantile.disclosure.policy import Policy
from fedquantile.document import Block, Bullets, Grid, Text

NOT_PRIVATE = (
    "This is not differential privacy: the noise is sized by the rows themselves, and it limits "
    "what the files show without a formal bound."
)
EXACT = (
    "holds EXACT sums and fits, with no noise. Whoever knows people's other columns can work out "
    "single people's values from it."
)
INFERABLE = (
    "About how many rows there are, the columns' names, the common levels, and each column's "
    "mean and spread.",
    "The unit of the times to an event and, if visits are uneven, the times at which at least "
    "min_cell people had one. These carry no noise.",
    "The outcome that the models expect for any values of the columns. For an unusual person it "
    "can be near the true one, and hint that the person is among the rows.",
    "For someone who knows every other cell of the table, a better guess at the last one. "
    "'fedquantile audit' measures this.",
)


def summary_sheet(summary: Summary) -> Iterator[Block]:
    """The steward's page."""
    policy, items = summary.policy, contents(summary)
    if not items:
        yield Text(
            "It holds no figure: only the site's name, its columns' names, its policy and its "
            "public keys."
        )
        return
    rows = [[item.field, item.meaning, f"{item.numbers:,}"] for item in items]
    yield Grid(
        ["Field", "What it is", "Numbers"],
        "ntf",
        [*rows, ["all", "", f"{sum(item.numbers for item in items):,}"]],
    )
    if not summary.noise:
        remedy = (
            "The site's policy allows that (allow_order_statistics)."
            if policy.allow_order_statistics
            else "It is from an earlier release. Do not send it: summarize again. If it has "
            "left, see the changelog."
        )
        yield Text(remedy, f"This summary {EXACT}")
    elif summary.rehearsal:
        yield Text(
            "Its noise comes from a seed, and not from a secret key.",
            "This summary is a rehearsal's.",
        )
    else:
        yield Text(
            f"Every figure carries secret noise of about {summary.noise:.2g} times its own "
            "sampling error, and counts are rounded at random to fives.",
            "Noise.",
        )
    yield Grid(
        ["Rule", "Found", "Result"],
        "ttn",
        [[rule, found, "pass" if passed else "FAIL"] for rule, found, passed in _rules(summary)],
    )
    if weaker := loosened(policy):
        yield Text("", f"LOOSER than the default policy: {', '.join(weaker)}.")
    yield Text(f"{NOT_PRIVATE} What can still be inferred:")
    yield Bullets(INFERABLE)


def _rules(summary: Summary) -> Iterator[tuple[str, str, bool]]:
    """Each rule of the policy that a file can show. Counts are judged as far as rounding allows."""
    policy, models, slack = summary.policy, summary.models.values(), 4 * bool(summary.noise)
    people = min([summary.rows.units, *(one.rows.units for one in models)])
    yield f"at least {policy.min_rows} people", f"{people:,}", people + slack >= policy.min_rows
    yield (
        "noise in every figure",
        f"{summary.noise:.2g}",
        bool(summary.noise) or policy.allow_order_statistics,
    )
    smallest = min(filter(None, _counts(summary)))
    yield (
        f"no count below {policy.min_cell}",
        f"smallest {smallest:,}",
        smallest >= min(policy.min_cell, people),
    )
    sizes = [(len(model.fit.terms) + 1) / (model.rows.units + slack) for model in models]
    lent = filter(None, summary.predictor.models if summary.predictor else ())
    most = max(
        [0, *sizes, *(model.degrees_of_freedom / (summary.rows.units + slack) for model in lent)]
    )
    yield (
        f"at most {policy.max_parameters_per_row:g} parameters a person in any model",
        f"{most:.2f}",
        most <= policy.max_parameters_per_row + 1e-9,
    )
    trees = summary.predictor and summary.predictor.trees
    rule = f"at least {policy.min_leaf} people in each leaf" if policy.allow_trees else "no trees"
    passed = not trees or (policy.allow_trees and trees.fewest_rows >= policy.min_leaf)
    yield rule, f"{trees.fewest_rows} or more" if trees else "no trees", passed


def _counts(summary: Summary) -> Iterator[int]:
    for rows in (summary.rows, *(part.rows for part in summary.models.values())):
        yield from (count or 0 for count in astuple(rows))
    for group in summary.description.groups if summary.description else ():
        yield group.rows
        for one in filter(None, (group.outcome, group.event, *group.columns.values())):
            yield from (one.empty, *one.counts.values())


def loosened(policy: Policy) -> list[str]:
    """The settings that are weaker than the defaults, as a policy file would have them."""
    default = Policy()
    values = {n: (getattr(policy, n), getattr(default, n)) for n in policy.__struct_fields__}
    return [
        f"{name} = {str(own).lower()}"
        for name, (own, usual) in values.items()
        if (own > usual if name.startswith(("max_", "allow_")) else own < usual - 0.004)
    ]
