"""Time and memory of the solver and of the federated steps: python -m benchmarks.speed"""

from benchmarks.harness import Store, parser
from benchmarks.speed.federation import FederationTables
from benchmarks.speed.solver import SolverTables

SOLVER = ("gaussian", "hard", "quantiles")
FEDERATION = ("combine", "pfcp", "sources", "commands", "jobs")


def main() -> None:
    options = parser(__doc__)
    sections = SOLVER + FEDERATION
    options.add_argument("--sections", nargs="+", choices=sections, default=sections)
    options.add_argument(
        "--threads", nargs="+", type=int, default=[1, 2], help="for the solver's sections"
    )
    args = options.parse_args()
    store = Store(args.out, "speed")
    for threads in args.threads:
        solver = SolverTables(store, args.data, threads, args.quick)
        for section in (name for name in SOLVER if name in args.sections):
            print(f"## {section}, threads: {threads}", *getattr(solver, section)(), "", sep="\n\n")
    federation = FederationTables(store, args.data, args.out, args.quick)
    for section in (name for name in FEDERATION if name in args.sections):
        print(f"## {section}", *getattr(federation, section)(), "", sep="\n\n")


if __name__ == "__main__":
    main()
