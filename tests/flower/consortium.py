"""Three sites' tables and keys in one folder, and ways to run their study."""

import copy
import hashlib
import json
import os
from contextlib import chdir
from unittest import mock

import numpy as np
import pandas as pd

from fedquantile import Column, Policy, Study
from fedquantile.cli.main import run_command
from fedquantile.disclosure import codec
from fedquantile.disclosure.log import ReleaseLog
from fedquantile.disclosure.messages.totals import Request
from fedquantile.disclosure.seal import roster_code, signing_keys
from fedquantile.flower import keys
from fedquantile.flower.federation import Session
from fedquantile.flower.processes import free_port
from fedquantile.flower.site import SiteEndpoint
from fedquantile.flower.site_work import SiteWork
from fedquantile.notes import recorded
from fedquantile.steps.reading import read_rows

SITES = ("north", "south", "west")
SMALL = "east"  # it has too few patients for a summary
MARKER = "PATIENT-7731"
STUDY = Study(
    outcome="cost",
    columns=[Column("age"), Column("dose"), Column("smoker", "categorical", ("no", "yes"))],
    quantiles=(0.25, 0.5),
)


def table(site, rows=None):
    rows = rows or (9 if site == SMALL else 150)
    rng = np.random.default_rng(list(site.encode()))
    frame = pd.DataFrame({"age": rng.normal(50, 10, rows), "dose": rng.normal(size=rows)})
    smokes = rng.random(rows) < 0.4
    cost = 0.1 * frame.age + 2 * frame.dose + smokes + rng.normal(size=rows)
    return frame.assign(smoker=np.where(smokes, "yes", "no"), cost=cost).round(3)


def write_tables(folder, study=STUDY):
    study.save(folder / "study.toml")
    for site in (*SITES, SMALL):
        table(site).to_csv(folder / f"{site}.csv", index=False)


def logged(path):
    """The entries of a release log."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def at_home(folder, site):
    """Within it, this process has the site's secret and log. The secret depends on its name."""
    home = folder / f"{site}.home"
    home.mkdir(exist_ok=True)
    (home / "site.key").write_text(hashlib.sha256(site.encode()).hexdigest())
    return mock.patch.dict(os.environ, FEDQUANTILE_HOME=str(home))


class Consortium:
    """The keys of a coordinator, of `SITES` and of `SMALL`, with the sites' tables."""

    def __init__(self, folder):
        self.folder = folder
        write_tables(folder)
        local = {"host": "127.0.0.1", "listen": "127.0.0.1"}
        self.hub = keys.set_up_coordinator(folder / "hub", port=free_port(), **local)
        self.keys = {site: self.join(site, site) for site in (*SITES, SMALL)}
        self.cards = [self.keys[site].card for site in SITES]
        self._made = {}

    def join(self, site, name):
        invitation = self.hub.folder / keys.INVITATION
        with at_home(self.folder, name):
            return keys.set_up_site(self.folder / name, site=site, invitation=invitation)

    def code(self, sites):
        return roster_code({site: self.keys[site].card.signing_key for site in sites})

    def work(self, site, folder, *, frame=None, study=STUDY, policy=None):
        """What a site computes. Summaries of the usual tables are made only once."""
        policy, path = policy or Policy(), self.folder / f"{site}.csv"
        if frame is not None:
            frame.to_csv(path := folder / f"{site}.csv", index=False)
        key = site, path.read_bytes(), study.fingerprint, policy
        if key not in self._made:
            with at_home(self.folder, site), recorded():
                rows = read_rows(path, study)
                self._made[key] = SiteWork(study, rows, site=site, policy=policy, output=folder)
        work = copy.copy(self._made[key])
        work.site = copy.copy(work.site)
        work.site.log = ReleaseLog(work.site.data, folder / f"{site}.log")
        work.output = folder / f"{site}.predictor.json"
        return work

    def site(self, site, folder, *, roster=None, max_rounds=100, progress=print, **settings):
        """Its log, its predictor and any code that it writes down are in `folder`."""
        own, work = self.keys[site]._replace(folder=folder), self.work(site, folder, **settings)
        return SiteEndpoint(own, work, roster=roster, max_rounds=max_rounds, progress=progress)

    def session(self, transport, said, *, sites=SITES, study=STUDY, quorum=None, timeout=0.2):
        cards = [self.keys[site].card for site in sites]
        settings = {"quorum": quorum, "timeout": timeout, "progress": said.append}
        return Session(transport, cards, self.hub.key, study=study.fingerprint, **settings)


def command(folder, *arguments):
    with chdir(folder):
        return run_command(list(map(str, arguments)))


def by_files(folder, sites, *options):
    """The same study by the commands that pass files, in a new folder. It ends in `model.json`."""
    (folder / "in").mkdir(parents=True)
    write_tables(folder)

    def each_site(step, output, *more):
        for site in sites:
            own = "study.toml", f"{site}.csv", "--site", site
            with at_home(folder, site):
                assert command(folder, step, *own, *more, "-o", output.format(site)) == 0

    each_site("summarize", "in/{}.json")
    for number in range(1, 9):
        outputs = "-o", "model.json", "--table", "coefficients.csv"
        assert command(folder, "combine", "study.toml", "in", *outputs, *options) == 0
        if not (folder / "request.json").exists():
            return folder
        code = roster_code(signing_keys(codec.load(folder / "request.json", Request).roster))
        each_site("answer", f"in/{{}}-{number}.json", "request.json", "--roster", code)
    raise AssertionError("the exchanges do not end")
