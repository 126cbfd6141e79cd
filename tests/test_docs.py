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
STUDY, SITES = ROOT / "docs/study.md", ("north", "south", "east")
DOCTESTED = [p for p in sorted((ROOT / "src").rglob("*.py")) if ">>> " in p.read_text("utf-8")]


def name(path):
    return str(path.relative_to(ROOT))


def follow(page, capsys):
    """Do as a reader would, and return all that was printed.

    Python blocks share a namespace, and a TOML block that starts with a file's name is saved. A
    command with NAME runs for each site, and CODE is the roster's, as `combine` last printed it.
    """
    namespace, printed = {"__name__": "__main__"}, ""
    for language, code in BLOCK.findall(page.read_text(encoding="utf-8")):
        if language == "python":
            exec(compile(code, name(page), "exec"), namespace)
        elif language == "toml" and code.startswith("# "):
            Path(code.split()[1]).write_text(code, encoding="utf-8")
        elif language == "sh" and code.startswith("fedquantile "):
            for line in code.splitlines():
                if "CODE" in line:
                    line = line.replace("CODE", re.findall(r"--roster (\S+)", printed)[-1])
                for command in dict.fromkeys(line.replace("NAME", site) for site in SITES):
                    assert run_command(shlex.split(command, comments=True)[1:]) == 0, command
                    printed += capsys.readouterr().out
    plt.close("all")
    return printed


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
@pytest.mark.parametrize("page", [page for page in WITH_EXAMPLES if page != STUDY], ids=name)
def test_a_pages_examples_run(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    follow(page, capsys)


@pytest.mark.filterwarnings("ignore::fedquantile.errors.FedQuantileWarning")
def test_the_stroke_study_goes_as_its_page_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    printed = follow(STUDY, capsys)
    assert printed.count("PROVISIONAL") == 2
    assert "No further exchange is needed" in printed
    assert fq.load("model.json").n_rows_ == 909
    heparin = pd.read_csv("coefficients.csv").query("term == 'heparin[Y]'")
    assert len(heparin) == 3
    assert (abs(heparin.estimate + 5) < 3 * heparin.std_error).all()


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
