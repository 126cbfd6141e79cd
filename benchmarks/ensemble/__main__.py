"""The one-shot ensemble's stability and assumptions. It prints Markdown tables."""

import warnings

from threadpoolctl import threadpool_limits

import fedquantile as fq
from benchmarks import harness
from benchmarks.ensemble import assumptions, real, stability

PARTS = {
    "stability": stability.run,
    "shuffled": real.shuffled,
    "assumptions": assumptions.run,
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--repeats", type=float, default=1.0, help="a factor on all repeats")
    arguments = parser.parse_args()
    store = harness.Store(arguments.out, "ensemble")
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    with threadpool_limits(1):
        for name in arguments.only:
            for title, table in PARTS[name](store, arguments):
                print(f"\n## {title}\n\n{table}", flush=True)


if __name__ == "__main__":
    main()
