import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression

import fedquantile as fq
from fedquantile import PersonalizedConformalClassifier as Classifier
from fedquantile.conformal.scores import Adaptive

LABELS = np.array(["cat", "dog", "owl"])


def site(seed, n=150):
    """X, labels and their true probabilities."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, 3))
    p = np.exp(2 * X) / np.exp(2 * X).sum(axis=1, keepdims=True)
    y = LABELS[(rng.random((n, 1)) > p.cumsum(axis=1)).sum(axis=1)]
    return X, y, pd.DataFrame(p, columns=LABELS)


def test_split_keeps_the_classes_above_the_ranked_probability():
    (X, y, p), (new, _, q) = site(0, 99), site(1)
    cp = Classifier(None, [0.9, 0.3], "split").fit_conformalize(X, y, predictions=p)
    labels, sets = cp.predict_set(new, predictions=q[["owl", "cat", "dog"]])
    least = np.sort(p.to_numpy()[y[:, None] == LABELS])[9]
    np.testing.assert_array_equal(sets[:, :, 0], q >= least)
    np.testing.assert_array_equal(labels, q.idxmax(axis=1))
    # At 0.3 most sets would be empty.
    np.testing.assert_array_equal(sets[:, :, 1], labels[:, None] == cp.classes_)


def test_adaptive_score_shares_ties():
    scores = Adaptive().scores(np.array([[0.2, 0.6, 0.2, 0.0]]))
    np.testing.assert_allclose(1 / (1 + np.exp(-scores)), [[0.8, 0.3, 0.8, 1.0]], atol=1e-9)


def test_own_predictor_with_a_class_that_only_a_source_has(tmp_path):
    cp, (X, y, _) = Classifier(), site(0)
    Xb, yb, _ = site(2)
    sources = [cp.summarize(*site(1)[:2], site="a")]
    sources.append(cp.summarize(Xb[yb != "cat"], yb[yb != "cat"], site="b"))
    cp.fit_conformalize(X[y != "owl"], y[y != "owl"], sources=sources, site="t")
    assert cp.classes_.tolist() == LABELS.tolist()
    new, truth, _ = site(3, 600)
    labels, sets = cp.predict_set(new)
    assert sets[truth[:, None] == LABELS][truth != "owl"].mean() > 0.75
    assert sets.any(axis=1).all() and sets.sum(axis=1).mean() < 2
    cp.save(tmp_path / "p.json")
    loaded = fq.load(tmp_path / "p.json")
    np.testing.assert_array_equal(loaded.predict_set(new[7:8])[1], sets[7:8])
    np.testing.assert_array_equal(loaded.predict(new), labels)
    assert loaded.borrowing_report().measure == "set size"


@pytest.mark.parametrize("values", [[2, 10], [False, True], [0.5, 1.0], ["no", "yes"]])
def test_two_classes_keep_their_type(values, tmp_path):
    X, y, _ = site(0, 200)
    y = np.array(values)[(y == "cat").astype(int)]
    cp = Classifier()
    source = cp.summarize(X[:140], y[:140], site="a")
    cp.fit_conformalize(X[140:], y[140:], sources=[source], site="t").save(tmp_path / "p.json")
    labels = fq.load(tmp_path / "p.json").predict(X)
    assert cp.classes_.tolist() == values and labels.dtype == y.dtype
    assert (labels == y).mean() > 0.7


def test_classes_come_from_the_argument_the_study_or_the_model():
    X, y, p = site(0)
    model = LogisticRegression().fit(*site(1)[:2])
    columns = [fq.Column(name) for name in "abc"]
    study = fq.Study(outcome="y", columns=columns, task="classification", classes=LABELS[::-1])
    plain = Classifier(model).fit_conformalize(X[y != "owl"], y[y != "owl"])
    assert plain.classes_.tolist() == LABELS.tolist()
    for settings in ({"study": study}, {"classes": ["owl", "dog", "cat", "bat"]}):
        cp = Classifier(model, **settings).fit_conformalize(X, y)
        assert cp.classes_[:3].tolist() == ["owl", "dog", "cat"]
        np.testing.assert_array_equal(cp.predict(X), model.predict(X))
    with pytest.raises(fq.InputError, match="Pass classes="):
        Classifier().fit(X, y, predictions=p.to_numpy())


def test_unknown_labels_score_infinity():
    (X, y, p), (new, labels, q) = site(0), site(1, 20)
    cp = Classifier().fit(X, y, predictions=p)
    labels[:3] = "bat"
    with pytest.warns(fq.CalibrationWarning, match="3 calibration rows have a label"):
        cp.conformalize(new, labels, predictions=q)
    assert cp.predict_set(X, predictions=p)[1].all()
    with pytest.raises(fq.InputError, match="missing in 1 of"):
        cp.conformalize(new, [None, *labels[1:]], predictions=q)


def test_an_unlisted_label_warns_when_every_row_fits():
    X, y, _ = site(0, 60)
    y[:6] = "bat"
    with pytest.warns(fq.CalibrationWarning, match="calibration rows have a label that is not"):
        Classifier(classes=LABELS).fit_conformalize(X, y)


def test_eight_calibration_rows_give_all_labels():
    X, y, p = site(0, 8)
    with pytest.warns(fq.CalibrationWarning, match="at least 9"):
        cp = Classifier(method="split").fit_conformalize(X, y, predictions=p)
    assert cp.predict_set(X, predictions=p)[1].all()


def test_localizing_repairs_a_group_that_the_model_gets_wrong():
    def rows(seed, n):
        rng = np.random.default_rng(seed)
        hard, logits = rng.random(n) < 0.3, 3 * rng.normal(size=(n, 6))
        y = np.argmax(np.where(hard, 0.3, 2.0)[:, None] * logits + rng.gumbel(size=(n, 6)), axis=1)
        return hard[:, None] * 1.0, y, np.exp(logits) / np.exp(logits).sum(axis=1, keepdims=True)

    (X, y, p), (new, truth, q), covered = rows(0, 2000), rows(1, 3000), {}
    for method in ("split", "glcp"):
        cp = Classifier(method=method, classes=range(6)).fit_conformalize(X, y, predictions=p)
        hits = cp.predict_set(new, predictions=q)[1][np.arange(3000), truth, 0]
        covered[method] = hits[new[:, 0] == 1].mean()
    assert covered["split"] < 0.75 and covered["glcp"] > 0.83


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: p * 2, "not probabilities"),
        (lambda p: p.set_axis([0, 1, 2], axis=1), "name none of the labels"),
        (lambda p: p.mask(p > 0.99), "prediction is missing"),
        (lambda p: p[1:], "got 149 and 150"),
    ],
)
def test_bad_probabilities_are_refused(change, message):
    X, y, p = site(0)
    with pytest.raises(fq.InputError, match=message):
        Classifier().fit(X, y, predictions=change(p))
