"""The share of outcomes read off, and of members recognised, from each part of a summary."""

import warnings
from collections import defaultdict

import numpy as np

import fedquantile as fq
from benchmarks import harness
from benchmarks.disclosure.sites import TABLES, population, study_of
from benchmarks.first_release import FirstRelease
from fedquantile.data.rows import frame_rows
from fedquantile.notes import recorded
from fedquantile.release import codec
from fedquantile.release.door import Door
from fedquantile.release.messages.summary import Summary
from fedquantile.workflow.audit import attacks
from fedquantile.workflow.audit.readings import LEAST_SQUARES, least_squares, read_summary

DRAWS = {40: 100, 200: 50, 2000: 20}
OLD = FirstRelease()


def summary_text(release, name, folder, rows):
    if release == "first":
        module = "benchmarks.disclosure.sites"
        return OLD.call(module, "first_release_summary", name, folder, rows.tolist())
    frame = population(name, folder)
    try:
        return codec.encode(fq.summarize(study_of(frame), frame.iloc[rows], site="a")).decode()
    except fq.PolicyError:
        return None


def case(release, name, size, draws, folder, files):
    """For each part, the share read off and the share recognised by each attack."""
    frame = population(name, folder)[: 20 * size]
    rows = frame_rows(frame, study_of(population(name, folder)))
    found = defaultdict(list)
    for draw in range(draws):
        chosen = np.sort(np.random.default_rng([size, draw]).permutation(len(rows))[:size])
        text = files.get(
            [name, size, draw], lambda c=chosen: summary_text(release, name, folder, c)
        )
        if text is None:
            continue
        data = Door(rows.take(chosen), site="a", policy="default").data
        summary = codec.decode(text.encode(), Summary)
        members, absent = np.zeros(len(rows), bool), np.ones(len(rows), bool)
        members[chosen[data.positions]], absent[chosen] = True, False
        readings = read_summary(summary, rows) | {LEAST_SQUARES: least_squares(data, rows)}
        for part, reading in readings.items():
            found[part].append((reading, members, absent))
    return {part: figures(each, rows.y) for part, each in found.items() if len(each) > draws / 2}


def figures(each, y):
    readings, members, absent = zip(*each, strict=True)
    members, absent = np.array(members), np.array(absent)
    result = attacks.recognised(readings, members, absent)
    if "distance" in result:
        hits = attacks.on_outcome(np.array([one.distance for one in readings]), y)
        result["read off"] = attacks.share_of(hits - attacks.chance_of(hits, absent), members)
    return result


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tables", default=",".join(TABLES))
    parser.add_argument("--releases", default="first,current")
    options = parser.parse_args()
    folder = str(options.data.resolve())
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    for release in options.releases.split(","):
        files = harness.Store(options.out, f"disclosure-files-{release}")
        for size, draws in ({40: 20} if options.quick else DRAWS).items():
            for name in options.tables.split(","):
                if len(population(name, folder)) < 6 * size:
                    continue
                with recorded():
                    found = case(release, name, size, draws, folder, files)
                for part, one in found.items():
                    print(
                        release,
                        size,
                        name,
                        part,
                        {k: f"{100 * v[0]:.1f}±{100 * v[1]:.1f}" for k, v in one.items()},
                        flush=True,
                    )


main()
