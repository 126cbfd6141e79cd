"""The public names, arguments and flags of the installed fedquantile, as plain data.

`interface.json` is this file's output under the first release: `python interface.py`.
"""

import inspect
import json
from pathlib import Path

from typer.main import get_command

import fedquantile as fq
from fedquantile.cli.main import app

MODULES = ("", "baselines", "distributions", "metrics", "plots")


def python_interface():
    """For each public name and member, its parameters; None if it cannot be called."""
    found = {}
    for prefix in MODULES:
        module = getattr(fq, prefix) if prefix else fq
        for name in module.__all__:
            value, path = getattr(module, name), f"{prefix}.{name}".lstrip(".")
            found[path] = _parameters(value)
            if inspect.isclass(value):
                ours = [base for base in value.__mro__ if base.__module__.startswith("fedquantile")]
                members = {m for base in ours for m in vars(base) if not m.startswith("_")}
                found |= {f"{path}.{m}": _parameters(getattr(value, m)) for m in sorted(members)}
    return found


def exception_bases():
    classes = {name: getattr(fq, name) for name in fq.__all__ if name.endswith(("Error", "ing"))}
    return {name: [base.__name__ for base in cls.__mro__] for name, cls in classes.items()}


def command_interface(command=None, path="fedquantile"):
    command = command or get_command(app)
    found = {
        path: [
            {
                "flags": p.opts if p.param_type_name == "option" else [],
                "required": p.required,
                "default": None if p.default is None else str(p.default),
                "several": p.multiple or p.nargs == -1,
                "choices": list(getattr(p.type, "choices", ())),
            }
            for p in command.params
        ]
    }
    for word, inner in getattr(command, "commands", {}).items():
        found |= command_interface(inner, f"{path} {word}")
    return found


def _parameters(value):
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in parameters
    ]


def write(path, sections):
    """One line for each entry."""
    lines = [
        f" {json.dumps(section)}: {{\n"
        + ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items())
        + "\n }"
        for section, entries in sections.items()
    ]
    path.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    write(
        Path(__file__).with_suffix(".json"),
        {"python": python_interface(), "bases": exception_bases(), "commands": command_interface()},
    )
