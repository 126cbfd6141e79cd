"""Run both papers' experiments, and write their page of the manual once every case has run."""

import math
import time
import warnings
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from benchmarks import harness
from benchmarks.papers import conformal, ensemble, page
from benchmarks.papers.cases import GROUPS, Results, in_turn

PARTS = ("conformal", "ensemble")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS, help="run one paper")
    parser.add_argument("--methods", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--minutes", type=float, default=math.inf, help="stop after this CPU time")
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[2] / "docs")
    arguments = parser.parse_args()
    cases = conformal.cases(arguments.data, arguments.out) + ensemble.cases(arguments.data)
    chosen = [case for case in cases if case.part in arguments.only]
    chosen = [replace(case, repeats=2) for case in chosen] if arguments.quick else chosen
    results = Results(arguments.out)
    with warnings.catch_warnings(action="ignore"), threadpool_limits(1):
        for case, seed in in_turn(chosen):
            if (start := time.process_time()) > 60 * arguments.minutes:
                break
            results.run(case, seed, arguments.methods)
            print(*case.key, f"repeat {seed + 1}: {time.process_time() - start:.1f} s", flush=True)
    # Read afresh, since another process may have run the other paper meanwhile.
    results = Results(arguments.out)
    runs = {case.key: results.of(case) for case in cases}
    if waiting := sum(run.empty for run in runs.values()):
        print(f"The page waits for {waiting} cases. Run both papers, with both methods.")
    else:
        print(page.write(runs, arguments.docs))


if __name__ == "__main__":
    main()
