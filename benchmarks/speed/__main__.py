"""Time and memory of the commands and of the solver: python -m benchmarks.speed"""

from benchmarks.harness import Store, parser
from benchmarks.speed.commands import CommandTables
from benchmarks.speed.solver import SolverTables

COMMANDS = ("commands", "jobs", "files")
SOLVER = ("exact", "peers")


def main() -> None:
    options = parser(__doc__)
    sections = COMMANDS + SOLVER
    options.add_argument("--sections", nargs="+", choices=sections, default=sections)
    args = options.parse_args()
    store = Store(args.out, "speed")
    commands = CommandTables(store, args.quick)
    solver = SolverTables(store, args.data, args.quick)
    for section in args.sections:
        tables = getattr(commands if section in COMMANDS else solver, section)()
        print(f"## {section}", *tables, "", sep="\n\n", flush=True)


if __name__ == "__main__":
    main()
