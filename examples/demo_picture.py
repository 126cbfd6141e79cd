"""Draw the README's picture from the demo: python examples/demo_picture.py docs/images/demo.png"""

import sys
import warnings

import matplotlib.pyplot as plt
import pandas as pd

import fedquantile as fq
from fedquantile.steps.demo import demo_plan
from fedquantile.steps.run import RunResult, run_study


def draw(run: RunResult, path: str) -> None:
    plt.rcParams.update({"font.size": 9, "axes.titlelocation": "left", "axes.titlepad": 20})
    figure, (left, middle, right) = plt.subplots(1, 3, figsize=(12.5, 3.9), layout="constrained")

    model = run.model["adjusted"]
    fq.plots.column_map(model, ax=left)
    left.set_title("Sites hold different columns", weight="bold")

    fq.plots.forest(model, "educ", quantile=0.5, ax=middle)
    middle.set_title("One slope, with no rows shared", weight="bold")
    middle.set_xlabel("Slope of median log wage on schooling")

    alone, borrowed = (
        pd.concat([rows, rows.assign(site="all sites")])
        for _, rows in run.held_out.groupby("method")
    )
    ends = ["lower", "upper"]
    fq.plots.borrowing(
        alone["outcome"],
        alone[ends],
        borrowed[ends],
        confidence_level=0.9,
        by=alone["site"],
        ax=right,
    )
    right.set_title("Intervals of a site with 30 rows", weight="bold")
    figure.savefig(path, dpi=120, metadata={"Software": None})


if __name__ == "__main__":
    warnings.simplefilter("ignore", fq.FedQuantileWarning)
    plan, _ = demo_plan(1)
    draw(run_study(plan, lambda what, done: None), sys.argv[1])
