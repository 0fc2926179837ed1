"""Hewitt and Liang's control task, on a toy tagging set."""

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import PredefinedSplit, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from probing_jax import InputError, Logistic, ProbingWarning, load_dataset, sweep
from probing_jax.controls import baselines
from probing_jax.controls.baselines import baseline_scores
from probing_jax.controls.control_task import labels_by_type
from probing_jax.data.dataset import make_dataset
from tests.helpers import planned, signal

RNG = np.random.default_rng(0)
TYPES = RNG.integers(12, size=300)
WORDS = [f"w{each:02d}" for each in TYPES]
SENTENCES = [" ".join(WORDS[i - i % 6 : i - i % 6 + 6]) for i in range(300)]
DATA = make_dataset("tags", SENTENCES, TYPES % 3, spans=np.array([(i % 6 * 4, i % 6 * 4 + 3) for i in range(300)]))
# The first layer holds each word's identity, and the second only its tag.
X = np.stack([RNG.normal(size=(12, 16))[TYPES], RNG.normal(size=(3, 16))[TYPES % 3]])
X = X + 0.05 * RNG.normal(size=X.shape)


@pytest.mark.slow
def test_selectivity_is_low_where_a_probe_can_remember_words(tmp_path, no_figures):
    result = sweep(X, DATA, Logistic(C=1.0), controls="control_task", output_dir=tmp_path)
    selectivity = result.controls.groupby("layer").selectivity.mean()
    assert selectivity[0] < 0.01 and selectivity[1] > 0.25 and "near-copies" not in str(result.warnings)

    labels = result._run.control(result._run.real[0], "control_task").labels[:, 0]
    assert all(len(set(labels[each == TYPES])) == 1 for each in range(12))
    model, folds = make_pipeline(StandardScaler(), LogisticRegression(tol=1e-8)), PredefinedSplit(result.examples.fold)
    real, control = (cross_val_score(model, X[1], y, cv=folds).mean() for y in (DATA.labels, labels))
    assert selectivity[1] == pytest.approx(real - control, abs=0.01)

    again = sweep(X, DATA, Logistic(C=1.0), controls="control_task", output_dir=tmp_path)
    by_column = sweep(X, DATA.labels, Logistic(C=1.0), groups=DATA.groups, controls=(), control_column=TYPES)
    for other in (again, by_column):
        np.testing.assert_allclose(other.controls.selectivity, result.controls.selectivity)


def test_the_baselines_of_a_word_read_the_word_and_not_its_sentence():
    words = baseline_scores(planned(DATA))["bag_of_words"]
    np.testing.assert_array_equal(words.argmax(1), DATA.labels)


def test_the_bag_of_words_knows_only_its_training_rows():
    texts = load_dataset("demo").texts
    expected = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", sublinear_tf=True).fit(texts[:100]).transform(texts)
    ours = baselines._features(*baselines._counts(texts), np.arange(100))["bag_of_words"]
    np.testing.assert_allclose(ours.toarray(), expected.toarray())


def test_control_labels_follow_the_labels_own_distribution_and_keep_their_gaps():
    y = np.where(np.arange(4000) % 10 == 0, np.nan, np.arange(4000) % 10 > 7)[:, None]
    drawn = labels_by_type(np.arange(4000) // 2, y, 0)
    assert np.nanmean(drawn) == pytest.approx(2 / 9, abs=0.03) and (np.isnan(drawn) == np.isnan(y)).all()
    assert all(len(set(labels_by_type(np.arange(4000) % 2, y, seed)[1:3, 0])) == 2 for seed in range(10))


@pytest.mark.slow
def test_a_control_that_cannot_work_is_refused_by_name_and_left_out_of_all():
    x, y = signal()
    for control, message in {"control_task": "has no words", "untrained": "run the model", "mdl": "64"}.items():
        with pytest.raises(InputError, match=message):
            sweep(x[:, :60], y[:60], controls=control)
    found = set(sweep(x, y, "mass_mean", controls="all").controls.control)
    assert found == {"baseline", "shuffled", "erased", "erased_shuffled", "planted_linear", "planted_curved"}
    with pytest.warns(ProbingWarning, match="selectivity says nothing"):
        sweep(x, y, "mass_mean", control_column=np.arange(len(y)))
