"""The six real tables, read and standardised."""

import re
import warnings
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier

CRIME_COLUMNS = (
    "population householdsize racepctblack racePctWhite racePctAsian racePctHisp agePct12t21 "
    "agePct12t29 agePct65up pctUrban medIncome pctWWage pctWInvInc pctWPubAsst PctPopUnderPov "
    "PctNotHSGrad PctBSorMore PctUnemployed TotalPctDiv PctKids2Par"
)
STAR_TESTS = re.compile(
    r"g[2-8](\w+ss|\w+bs(obj)?raw|\w+bsobjpct|tbatts|readco|spells|vocabs|mathco|math_a|lang[em].|"
    r"studys)"
)
DERMA_CLASSES = ("akiec", "bcc", "bkl", "df", "mel", "nv", "vasc")


class Data(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    frame: pd.DataFrame


def read(folder: Path, file: str, **options) -> pd.DataFrame:
    path = Path(folder) / file
    if not path.exists():
        raise SystemExit(f"{path} is missing. See docs/benchmarks/data.md, and pass --data.")
    return pd.read_csv(path, low_memory=False, **options)


def standardised(columns: pd.DataFrame, *, unskew: bool = False) -> np.ndarray:
    """An empty cell becomes its column's mean."""
    columns = columns.astype(float)
    if unskew:
        skewed = columns.columns[columns.skew().abs() > 1]
        columns[skewed] = np.log1p(columns[skewed])
    return ((columns - columns.mean()) / columns.std(ddof=0)).fillna(0).to_numpy()


@cache
def bio(folder: Path) -> Data:
    frame = read(folder, "protein.csv.gz")
    X = standardised(frame.drop(columns="RMSD"), unskew=True)
    return Data(X, np.log1p(frame["RMSD"].to_numpy()), frame)


@cache
def bike(folder: Path) -> Data:
    frame = read(folder, "bike_hour.csv.gz")
    X = standardised(frame.loc[:, "hr":"windspeed"])
    return Data(X, np.log1p(frame["cnt"].to_numpy()), frame)


@cache
def crime(folder: Path) -> Data:
    frame = read(folder, "crime.csv.gz", encoding="latin-1", na_values="?")
    frame = frame.dropna(subset="ViolentCrimesPerPop")
    X = standardised(frame[CRIME_COLUMNS.split()])
    return Data(X, np.log1p(frame["ViolentCrimesPerPop"].to_numpy()), frame)


@cache
def star(folder: Path) -> Data:
    frame = read(folder, "star_act.csv.gz")
    background = pd.get_dummies(frame[["gender", "race", "birthyear", "g3freelunch"]])
    tests = frame[[name for name in frame if STAR_TESTS.fullmatch(name)]].select_dtypes("number")
    candidates = pd.concat([background.astype(float), tests], axis=1)
    # Correlation after filling, so that a column that is mostly empty ranks low.
    strength = candidates.fillna(candidates.mean()).corrwith(frame["hsacttot"]).abs()
    X = standardised(candidates[strength.nlargest(20).index])
    return Data(X, frame["hsacttot"].to_numpy(float), frame)


@cache
def concrete(folder: Path) -> Data:
    frame = read(folder, "concrete.csv")
    X = standardised(frame.drop(columns="csMPa"), unskew=True)
    return Data(X, frame["csMPa"].to_numpy(), frame)


@cache
def derma(folder: Path) -> Data:
    """One image of each lesion. Its features are learnt on other lesions, which no site holds."""
    frame = read(folder, "ham10000_8x8_rgb.csv.gz")
    lesions = frame.drop_duplicates("lesion_id")
    set_aside = lesions.groupby("dx").sample(frac=0.25, random_state=0)["lesion_id"]
    teaching = frame[frame["lesion_id"].isin(set_aside)]
    teaching = teaching.groupby("dx").sample(300, replace=True, random_state=0)
    lesions = lesions[~lesions["lesion_id"].isin(set_aside)]

    images = teaching.filter(like="pixel").to_numpy(float).reshape(-1, 8, 8, 3)
    turned = np.vstack([np.rot90(images, k, axes=(1, 2)).reshape(-1, 192) for k in range(4)])
    components = PCA(30, whiten=True, svd_solver="full").fit(turned)
    network = MLPClassifier(
        (10,), activation="tanh", alpha=0.1, learning_rate_init=0.01, max_iter=20, random_state=0
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        network.fit(components.transform(turned), np.tile(teaching["dx"].to_numpy(str), 4))
    inputs = components.transform(lesions.filter(like="pixel").to_numpy(float))
    features = np.tanh(inputs @ network.coefs_[0] + network.intercepts_[0])
    y = np.searchsorted(DERMA_CLASSES, lesions["dx"].to_numpy(str))
    return Data(standardised(pd.DataFrame(features)), y, lesions)
