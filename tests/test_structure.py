"""Rules of the architecture page that an import contract cannot hold."""

import ast
import re
from collections import Counter
from pathlib import Path

import pytest

import fedquantile as fq

SOURCE = Path(fq.__file__).parent
TREES = {
    path.relative_to(SOURCE).as_posix(): ast.parse(path.read_text("utf-8"))
    for path in SOURCE.rglob("*.py")
}
SHELLS = [name for name in TREES if name.startswith(("cli/", "views/", "flower/", "plots.py"))]


def nodes(kind, names=TREES):
    return [(name, n) for name in names for n in ast.walk(TREES[name]) if isinstance(n, kind)]


def callers(function):
    return {name for name, call in nodes(ast.Call) if ast.unparse(call.func) == function}


def test_no_two_classes_share_a_name():
    counts = Counter(node.name for _, node in nodes(ast.ClassDef) if node.name[0] != "_")
    assert [name for name, count in counts.items() if count > 1] == []


@pytest.mark.parametrize("function", ["screen", "Summary", "ScoreSummary", "ReleaseLog"])
def test_there_is_one_door_out_of_a_site(function):
    # The coordinator joins the totals of sites with other columns as if each set were a site.
    at_coordinator = {"quantile/totals/pooled.py"} if function == "Summary" else set()
    assert callers(function) - at_coordinator == {"disclosure/site.py"}


def test_warnings_are_raised_in_one_place():
    # The second is scikit-learn's own warning, which its checks of an estimator look for.
    assert callers("warnings.warn") == {"notes.py", "quantile/complete_cases.py"}


def test_the_shells_use_no_private_member():
    used = {
        (name, node.attr)
        for name, node in nodes(ast.Attribute, SHELLS)
        if re.match("_[a-z]", node.attr) and ast.unparse(node.value) not in ("self", "cls")
    }
    used |= {
        (name, alias.name)
        for name, node in nodes(ast.ImportFrom, SHELLS)
        for alias in node.names
        if re.match("_[A-Za-z]", alias.name)
    }
    ours = {node.attr for _, node in nodes(ast.Attribute, TREES.keys() - SHELLS)}
    ours |= {node.name for _, node in nodes(ast.FunctionDef | ast.ClassDef)}
    assert {pair for pair in used if pair[1] in ours - {"_replace"}} == set()
