"""The entry point: which commands there are, and how any of them ends."""

import gc
import glob
import os
import signal
import sys
from collections.abc import Sequence
from typing import Annotated

import typer
import typer.core

from fedquantile._version import __version__
from fedquantile.cli import coefficients, live, pages, predictions, release, simulate, study
from fedquantile.cli.options import with_groups
from fedquantile.errors import FedQuantileError

# Plain help, and imports inside the commands: both keep `--help` quick.
# Typer 0.20 would still import Rich, and escape the help's brackets for it.
vars(typer.core)["HAS_RICH"] = False
app = typer.Typer(
    help="Quantile regression and prediction intervals for sites that cannot pool their rows.",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
for command in (
    simulate.demo,
    simulate.run,
    study.init,
    release.summarize,
    release.inspect,
    release.audit,
    coefficients.combine,
    coefficients.answer,
    coefficients.describe,
    predictions.personalize,
    predictions.predict,
    predictions.monitor,
    predictions.update,
    pages.chart,
    pages.report,
):
    app.command()(with_groups(command))
app.add_typer(live.app, name="live", rich_help_panel=None)


@app.callback(invoke_without_command=True)
def _top(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version or context.invoked_subcommand is None:
        print(f"fedquantile {__version__}" if version else context.get_help())
        raise typer.Exit
    from fedquantile.cli.terminal import warnings_as_lines

    context.with_resource(warnings_as_lines())


def run_command(arguments: Sequence[str]) -> int:
    """Run a command line and return its exit status: 1 for a refusal, 2 for bad usage."""
    try:
        status = app(_expanded(arguments), prog_name="fedquantile", standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        status = 130
    except Exception as error:
        if os.environ.get("FEDQUANTILE_DEBUG"):
            raise
        return _explain(error)
    if status == 130:
        print("error: Interrupted.", file=sys.stderr)
    return status if isinstance(status, int) else 0


def main() -> None:
    # As an interrupt, so that unfinished files are removed.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    # Imports make many objects and no garbage. Searching them takes a fifth of a short command.
    gc.set_threshold(500_000)
    status = run_command(sys.argv[1:])
    gc.freeze()
    sys.exit(status)


def _expanded(arguments: Sequence[str]) -> list[str]:
    """With each pattern such as s/*.json replaced by its files, which Windows leaves to us."""
    result = []
    for before, argument in zip(["", *arguments], arguments, strict=False):
        is_path = argument.lower().endswith(".json") or os.path.dirname(argument)
        is_pattern = is_path and {"*", "?"} & set(argument) and not os.path.exists(argument)
        # Brackets are common in folders' names, and no pattern on Windows.
        found = glob.glob(argument.replace("[", "[[]")) if is_pattern else []
        result += sorted(found) if found and before not in ("-o", "--output") else [argument]
    return result


def _explain(error: Exception) -> int:
    from fedquantile.cli.terminal import complain

    # By its method, since Typer's releases differ in where they keep Click's exceptions.
    if hasattr(error, "format_message"):
        complain("error", f"{error.format_message()} See --help.")
        return 2
    if isinstance(error, FedQuantileError | OSError):
        complain("error", error)
    elif isinstance(error, MemoryError):
        complain("error", "Out of memory. Use fewer rows or columns, or a larger machine.")
    else:
        # The text of an unforeseen exception may hold a row's values.
        complain(
            "error",
            f"An unforeseen {type(error).__name__} stopped the command: a fault in fedquantile. "
            "Run it with FEDQUANTILE_DEBUG=1 for details, which may show data values.",
        )
    return 1
