"""Whatever a program could call in the first release, it can still call in the same way."""

import json
from pathlib import Path

import pytest

from tests.first_release import interface

RELEASED = json.loads(Path(__file__).with_name("interface.json").read_text())
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
# The file format's fields, which the reference says are not for programs.
NOT_CALLED = ("Summary",)


@pytest.fixture(scope="module")
def python():
    return interface.python_interface()


@pytest.mark.parametrize("name", RELEASED["python"])
def test_a_name_keeps_its_arguments(python, name):
    old, new = RELEASED["python"][name], python[name]
    if old is None or name in NOT_CALLED:
        return
    positional = [[p[0] for p in one if p[1] in POSITIONAL] for one in (old, new)]
    assert positional[1][: len(positional[0])] == positional[0]
    defaults = {p[0]: p[2] for p in new if not p[1].startswith("VAR_")}
    for argument, kind, default in old:
        if kind.startswith("VAR_"):
            assert kind in [p[1] for p in new]
        else:
            now = defaults.pop(argument)
            assert default in (None, now), argument
    assert None not in defaults.values(), "a new argument needs a default"


def test_errors_and_warnings_are_caught_as_before():
    now = interface.exception_bases()
    for name, bases in RELEASED["bases"].items():
        assert set(bases) <= set(now[name])


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_a_command_keeps_its_arguments_and_flags(command):
    new = interface.command_interface()[command]
    for old in RELEASED["commands"][command]:
        # An argument has no flags, and is matched by its position.
        now = next(p for p in new if set(old["flags"]) <= set(p["flags"]))
        new.remove(now)
        assert bool(now["flags"]) == bool(old["flags"])
        assert now["default"] == old["default"], old
        assert now["required"] <= old["required"] and now["several"] >= old["several"], old
        assert set(old["choices"]) <= set(now["choices"]), old
    assert not any(p["required"] for p in new)
