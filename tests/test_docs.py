import doctest
import importlib
import re
import runpy
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import fedquantile as fq
from fedquantile.cli.main import run_command

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
WITH_EXAMPLES = [p for p in PAGES if "```python\n" in p.read_text(encoding="utf-8")]
DOCTESTED = [p for p in sorted((ROOT / "src").rglob("*.py")) if ">>> " in p.read_text("utf-8")]


def name(path):
    return str(path.relative_to(ROOT))


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    """Python blocks share a namespace, and `sh` blocks of fedquantile commands run among them."""
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, name(page), "exec"), namespace)
        elif language == "sh" and code.startswith("fedquantile "):
            for line in code.splitlines():
                assert run_command(shlex.split(line, comments=True)[1:]) == 0, line
    plt.close("all")


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
@pytest.mark.parametrize("path", DOCTESTED, ids=name)
def test_a_modules_docstrings_are_true(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(".".join(path.relative_to(ROOT / "src").with_suffix("").parts))
    names = {"np": np, "pd": pd, "fq": fq}
    outcome = doctest.testmod(module, extraglobs=names, optionflags=doctest.NORMALIZE_WHITESPACE)
    plt.close("all")
    assert outcome.failed == 0


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/generate.py"))["pages"]()
    stale = [p for p, text in pages.items() if (ROOT / "docs" / p).read_text("utf-8") != text]
    assert stale == [], "Run: python docs/generate.py"


def test_every_public_name_is_in_the_reference():
    reference = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    modules = (fq, fq.baselines, fq.distributions, fq.metrics, fq.plots)
    names = {n: getattr(module, n) for module in modules for n in module.__all__}
    for cls in [value for n, value in names.items() if n.endswith(("Regressor", "Classifier"))]:
        ours = [base for base in cls.__mro__ if base.__module__.startswith("fedquantile")]
        names |= {n: None for base in ours for n in vars(base) if not re.match("_|set_", n)}
    assert [n for n in names if not re.search(rf"\b{n}\b", reference)] == []
