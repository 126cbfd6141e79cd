"""Three sites' tables and keys in one folder, and ways to run their study."""

import copy
import json

import numpy as np
import pandas as pd

from fedquantile import Column, Policy, Study
from fedquantile.flower import keys
from fedquantile.flower.federation import Session
from fedquantile.flower.processes import free_port
from fedquantile.flower.site import SiteEndpoint
from fedquantile.flower.site_work import SiteWork
from fedquantile.steps.reading import read_rows

SITES = ("north", "south", "west")
MARKER = "PATIENT-7731"
STUDY = Study(
    outcome="cost",
    columns=[Column("age"), Column("dose"), Column("smoker", "categorical", ("no", "yes"))],
    quantiles=(0.25, 0.5),
)


def table(site, rows=150):
    rng = np.random.default_rng(list(site.encode()))
    frame = pd.DataFrame({"age": rng.normal(50, 10, rows), "dose": rng.normal(size=rows)})
    smokes = rng.random(rows) < 0.4
    cost = 0.1 * frame.age + 2 * frame.dose + smokes + rng.normal(size=rows)
    return frame.assign(smoker=np.where(smokes, "yes", "no"), cost=cost).round(3)


def write_tables(folder, study=STUDY):
    study.save(folder / "study.toml")
    for site in SITES:
        table(site).to_csv(folder / f"{site}.csv", index=False)


def logged(path):
    """The entries of a release log."""
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


class Consortium:
    """The keys of a coordinator and of `SITES`, with the sites' tables."""

    def __init__(self, folder):
        self.folder = folder
        write_tables(folder)
        local = {"host": "127.0.0.1", "listen": "127.0.0.1"}
        self.hub = keys.set_up_coordinator(folder / "hub", port=free_port(), **local)
        self.keys = {site: self.join(site, site) for site in SITES}
        self.cards = [own.card for own in self.keys.values()]
        self._made = {}

    def join(self, site, name):
        invitation = self.hub.folder / keys.INVITATION
        return keys.set_up_site(self.folder / name, site=site, invitation=invitation)

    def work(self, site, folder, *, frame=None, study=STUDY, policy=None):
        """What a site computes. Summaries of the usual tables are made only once."""
        policy, path = policy or Policy(), self.folder / f"{site}.csv"
        if frame is not None:
            frame.to_csv(path := folder / f"{site}.csv", index=False)
        key = site, path, study, policy
        if key not in self._made:
            rows = read_rows(path, study)
            self._made[key] = SiteWork(study, rows, site=site, policy=policy, output=folder)
        work = copy.copy(self._made[key])
        work.door = copy.copy(work.door)
        work.output = folder / f"{site}.predictor.json"
        return work

    def site(self, site, folder, *, max_rounds=100, said=None, **settings):
        work = self.work(site, folder, **settings)
        work.door.keep_log(folder / f"{site}.log")
        progress = ([] if said is None else said).append
        return SiteEndpoint(self.keys[site], work, max_rounds=max_rounds, progress=progress)

    def session(self, transport, said, *, study=STUDY, quorum=None, timeout=1):
        settings = {"quorum": quorum, "timeout": timeout, "progress": said.append}
        return Session(transport, self.cards, self.hub.key, study=study.fingerprint, **settings)
