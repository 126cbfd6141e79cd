"""The share of outcomes read off, and of members recognised, from each part that a site sends."""

import warnings
from collections import defaultdict
from functools import partial

import numpy as np

import fedquantile as fq
from benchmarks import harness
from benchmarks.disclosure import sites
from fedquantile.disclosure.site import Site
from fedquantile.steps.audit import attacks
from fedquantile.steps.audit.readings import LEAST_SQUARES, least_squares, read_summary
from fedquantile.steps.summarizing import study_summary
from fedquantile.tables.rows import table_rows

DRAWS = {40: 100, 200: 50, 2000: 16}
VARIANTS = {"plan": list(sites.PLANS), "censored": [sites.CENSORED]}
POLICIES = {"strict": fq.Policy.strict(), "exact": fq.Policy(allow_order_statistics=True)}


def case(release, name, size, draws, folder):
    """For each part, the share read off and the share recognised by each attack."""
    whole = sites.population(name, folder)
    rows = table_rows(
        whole[: 20 * size], sites.study_of(whole, name if release == "plan" else None)
    )
    found, policy = defaultdict(list), POLICIES.get(release, fq.Policy())
    for draw in range(draws):
        members = np.random.default_rng([size, draw]).permutation(len(rows)) < size
        site = Site(rows.take(members), site="a", policy=policy, rehearsal=draw)
        if site.data.too_few:
            continue
        seen = np.ones(len(rows), bool) if rows.event is None else rows.event
        readings = read_summary(study_summary(site), rows)
        for part, reading in (readings | {LEAST_SQUARES: least_squares(site.data, rows)}).items():
            found[part].append((reading, members & seen, ~members & seen))
    return {part: figures(each, rows.y) for part, each in found.items() if len(each) > draws / 4}


def figures(each, y):
    readings, members, absent = zip(*each, strict=True)
    members, absent = np.array(members), np.array(absent)
    result = attacks.recognised(readings, members, absent)
    if "distance" in result:
        hits = attacks.on_outcome(np.array([one.distance for one in readings]), y)
        result["read off"] = attacks.share_of(hits - attacks.chance_of(hits, absent), members)
    return result


def cell(found, part, measure):
    """The worst table's figure, and the mean over tables with its standard error."""
    shares = np.array([one[part][measure] for one in found if measure in one.get(part, {})])
    if not len(shares):
        return ""
    values, error = 100 * shares[:, 0].clip(0), 100 * np.linalg.norm(shares[:, 1]) / len(shares)
    return (
        "0" if values.max() < 0.005 else f"{values.mean():.1f} ± {error:.1f} ({values.max():.1f})"
    )


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("--tables", default=",".join(sites.TABLES))
    parser.add_argument("--releases", default="default,strict,exact,plan,censored")
    parser.add_argument("--sizes", default=",".join(map(str, DRAWS)))
    options = parser.parse_args()
    folder, measures = str(options.data.resolve()), ("read off", "distance", "comparison")
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    for release in options.releases.split(","):
        store = harness.Store(options.out, f"disclosure-{release}")
        for size in [40] if options.quick else map(int, options.sizes.split(",")):
            draws, names = 20 if options.quick else DRAWS[size], options.tables.split(",")
            names = VARIANTS.get(release, names)
            names = [name for name in names if len(sites.population(name, folder)) >= 6 * size]
            found = [
                store.get([name, size, draws], partial(case, release, name, size, draws, folder))
                for name in names
            ]
            parts = dict.fromkeys(part for one in found for part in one)
            print(f"\n{release}: {draws} sites of {size} rows from each of {names}")
            print("Per cent of members: the mean over tables, and the worst table's in brackets\n")
            lines = [[part, *(cell(found, part, m) for m in measures)] for part in parts]
            print(harness.markdown(["part", *measures], lines), flush=True)


if __name__ == "__main__":
    main()
