"""The audit's own figures on the benchmark's sites, to set beside the true ones; and its time."""

import time
import warnings
from collections import defaultdict

import numpy as np

import fedquantile as fq
from benchmarks import harness
from benchmarks.disclosure import sites
from fedquantile.steps.audit.measure import audit
from fedquantile.tables.rows import table_rows


def main():
    options = harness.parser(__doc__).parse_args()
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    wholes = [sites.population(name, str(options.data.resolve())) for name in sites.TABLES]
    lines = []
    for size in [40] if options.quick else [40, 200]:
        found = defaultdict(list)
        for whole in (one for one in wholes if len(one) >= 6 * size):
            for start in range(0, (1 if options.quick else 4) * size, size):
                rows = table_rows(whole[start : start + size], sites.study_of(whole))
                for one in audit(rows, policy=fq.Policy(), only="coefficients").findings:
                    found[one.part] += [100 * one.recognised.value] if one.recognised else []
        lines.append([size, *(harness.mean_and_error(each, 1) for each in found.values())])
    print(harness.markdown(["rows", *found], lines))
    seconds = []
    for whole in [] if options.quick else (one for one in wholes if len(one) >= 12_000):
        start = time.process_time()
        audit(table_rows(whole[:2000], sites.study_of(whole)), policy=fq.Policy())
        seconds.append(time.process_time() - start)
    print("CPU seconds of a whole audit of 2,000 rows:", np.round(seconds, 1))


if __name__ == "__main__":
    main()
