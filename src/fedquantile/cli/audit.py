"""The command by which a steward measures what a summary would reveal."""

from fedquantile.cli import options as o
from fedquantile.cli.release import Only

_SMALL_SITE = 100  # rows, below which a bootstrap sample has too few distinct ones


def audit(
    study_file: o.StudyFile,
    data: o.Data,
    policy: o.Policy = "default",
    only: Only = None,
    predictions: o.Predictions = None,
    seed: o.Seed = 0,
    separator: o.Separator = None,
    decimal: o.Decimal = None,
    encoding: o.Encoding = None,
    sheet: o.Sheet = None,
    header_line: o.HeaderLine = None,
    mapping: o.Mapping = None,
) -> None:
    """Measure what a summary of these rows would reveal. Nothing is released."""
    from fedquantile.cli.terminal import heading, progress_bar, say, show_table
    from fedquantile.disclosure.policy import as_policy
    from fedquantile.disclosure.screen import MAX_SITE_NAME
    from fedquantile.steps.audit import measure
    from fedquantile.steps.audit.verdict import verdict
    from fedquantile.steps.reading import read_rows
    from fedquantile.study.study import Study

    study, rules = Study.load(study_file), as_policy(policy)
    options = o.read_options(separator, decimal, encoding, sheet, header_line, mapping)
    site = data.name[-MAX_SITE_NAME:]  # for the warnings
    with progress_bar() as advance:
        advance("Reading", 0)
        rows = read_rows(data, study, predictions=predictions, options=options)
        result = measure.audit(
            rows, policy=rules, site=site, only=only, seed=seed, progress=advance
        )
    used = result.summary.rows.used
    heading(f"What a summary of {used:,} rows of {data} would reveal")
    lines = [
        [
            part,
            "-" if read_off is None else f"{read_off:.1%}",
            "-" if found is None else f"{found.value:.1%} ± {found.error:.1%}",
        ]
        for part, read_off, found in result.findings
    ]
    show_table(["part", "outcomes read off", "members recognised"], lines)
    say()
    say("Read off: a released model gives the exact outcome, to someone who knows the columns.")
    say(
        "Recognised: picked out by someone who knows the whole row, and who wrongly picks 1% of "
        f"other people. It is measured on {result.draws} summaries of samples of {result.rows:,} "
        f"rows{', which reveal more of each than one of all would' * (result.rows < used)}. "
        "Least squares is for comparison, and is not released. Other attacks may find more."
        + " With so few rows, these figures can be twice the true ones."
        * (used < _SMALL_SITE)
    )
    first, *remedies = verdict(result)
    heading(first)
    for line in remedies:
        say(line)
    say("Nothing was written, logged or sent.")
