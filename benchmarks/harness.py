"""What all benchmarks share: their arguments, a store that makes them resumable, and tables."""

import argparse
import json
import math
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with --quick, --data and --out, to which a benchmark may add."""
    result = argparse.ArgumentParser(description=description)
    result.add_argument("--quick", action="store_true", help="few repeats and small sizes")
    result.add_argument("--data", type=Path, default=Path("../shared/data"), help="data folder")
    result.add_argument(
        "--out",
        type=Path,
        default=Path("benchmarks/results"),
        help="folder of finished cases; empty it after changing the code",
    )
    return result


class Store:
    """Finished cases, one JSON line each, so that an interrupted run resumes."""

    def __init__(self, folder: Path, name: str) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.path = folder / f"{name}.jsonl"
        self.done: dict[str, Any] = {}
        for line in self.path.read_text().splitlines() if self.path.exists() else ():
            try:
                key, value = json.loads(line)
            except ValueError:
                continue  # cut off by the interruption
            self.done[key] = value

    def get(self, key: Sequence[object], compute: Callable[[], Any]) -> Any:
        """The stored result of the case `key`, computed first if it is new."""
        name = "/".join(map(str, key))
        if name not in self.done:
            line = json.dumps([name, compute()], default=lambda value: value.tolist())
            with self.path.open("a") as file:
                file.write(f"\n{line}")
            self.done[name] = json.loads(line)[1]
        return self.done[name]


def mean_and_error(values: Iterable[float], digits: int = 3) -> str:
    """'mean ± standard error' over repeats."""
    array = np.asarray(list(values), dtype=float)
    error = array.std(ddof=1) / math.sqrt(len(array)) if len(array) > 1 else math.nan
    return f"{array.mean():.{digits}f} ± {error:.{digits}f}"


def markdown(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def paired_ratio(top: Sequence[float], bottom: Sequence[float]) -> tuple[float, float]:
    """The ratio of the means over the repeats that both have, and its standard error."""
    count = min(len(top), len(bottom))
    first, second = np.array(top[:count]), np.array(bottom[:count])
    value = first.mean() / second.mean()
    return value, (first - value * second).std(ddof=1) / math.sqrt(count) / second.mean()
