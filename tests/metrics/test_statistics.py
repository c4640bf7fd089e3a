"""Metrics against scikit-learn's, and intervals against simulations whose truth is known."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics
from sklearn.calibration import calibration_curve

from mpcache.metrics.scores import difference_interval, estimate, interval, lead_in_standard_errors
from mpcache.tasks import CLASSIFICATION, TASKS
from mpcache.tasks.kinds import OUTCOME

pytestmark = pytest.mark.filterwarnings("ignore:y_pred contains classes not in y_true")


def ours(task, outputs, targets):
    return TASKS[task].metrics(TASKS[task].outcomes(outputs, targets), targets)


@pytest.mark.parametrize("classes", [2, 9])
def test_classification(classes):
    random = np.random.default_rng(0)
    truth = random.choice(classes, 300, p=softmax(-np.arange(classes)))  # the last ones never occur
    logits = random.normal(size=(300, classes)) + np.eye(classes)[truth]
    logits = (logits.round() if classes == 2 else logits).astype(np.float32)  # with ties, for AUROC
    found, answers = ours("classification", logits, truth), logits.argmax(1)
    assert found["top1"] == pytest.approx(metrics.accuracy_score(truth, answers))
    assert found["balanced_accuracy"] == pytest.approx(metrics.balanced_accuracy_score(truth, answers))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(truth, answers, average="macro"))
    if classes == 2:
        assert found["auroc"] == pytest.approx(metrics.roc_auc_score(truth, logits[:, 1] - logits[:, 0]))
    else:
        assert "auroc" not in found
        assert found["top5"] == pytest.approx(
            metrics.top_k_accuracy_score(truth, logits, k=5, labels=range(9))
        )
    bins = CLASSIFICATION.reliability(CLASSIFICATION.outcomes(logits, truth), truth)
    accuracy, confidence = calibration_curve(answers == truth, softmax(logits, 1).max(1), n_bins=15)
    np.testing.assert_allclose(bins[:, 1:], np.column_stack([confidence, accuracy]), atol=1e-6)


def test_multilabel():
    random = np.random.default_rng(0)
    truth = (random.random((200, 4)) < [0.5, 0.2, 0.1, 0.02]).astype(np.float32)
    logits = (random.normal(-1, 1, truth.shape) + 2 * truth).round(1)
    assert ours("multilabel", logits, truth) == pytest.approx(
        {
            "map": metrics.average_precision_score(truth, logits),
            "macro_f1": metrics.f1_score(truth, logits > 0, average="macro"),
            "micro_f1": metrics.f1_score(truth, logits > 0, average="micro"),
        }
    )


def test_regression():
    truth, noise = np.random.default_rng(0).normal(size=(2, 100, 3)) * [1, 50, 0]
    values = truth + noise / 2 + 1
    assert ours("regression", values, truth) == pytest.approx(
        {
            "mae": metrics.mean_absolute_error(truth, values),
            "rmse": metrics.root_mean_squared_error(truth, values),
            "r2": metrics.r2_score(truth, values),
        }
    )


def two_models(task, random, groups, skill):
    """Estimates for two models that find the same images hard; and a group's images are alike."""
    count = len(groups)
    ease = 2 * random.normal(size=groups.max() + 1)[groups]
    targets = (random.random((count, 3)) < [0.5, 0.3, 0.2]).astype(float)
    shared, estimates = random.normal(size=(count, 3)), []
    for own_skill in (skill + 0.3, skill):
        outcomes = own_skill * targets + shared + 0.5 * random.normal(size=(count, 3))
        if task == "classification":
            outcomes = np.zeros(count, OUTCOME)
            outcomes["place"] = random.random(count) > expit(own_skill + ease)
        estimates.append(estimate(TASKS[task], [outcomes], targets, groups))
    return estimates


@pytest.mark.parametrize(
    ("task", "images", "group_size", "skill", "trials"),
    [
        ("classification", 50, 1, 1, 1500),
        ("classification", 1000, 1, 1, 1500),
        ("classification", 300, 1, 5, 1500),  # 97% are right
        ("classification", 600, 20, 1, 1500),
        ("regression", 100, 1, 1, 1500),
        ("multilabel", 300, 10, 1.5, 300),
    ],
)
def test_intervals_cover_the_truth_95_times_in_100(task, images, group_size, skill, trials):
    random = np.random.default_rng(0)
    population = np.arange(100_000) % 2 if task == "multilabel" else np.arange(1_000_000)
    first, second = (figure.value for figure in two_models(task, random, population, skill))
    covered = []
    for _ in range(trials):
        one, other = two_models(task, random, np.arange(images) // group_size, skill)
        bounds = interval(one), difference_interval(one, other)
        pairs = zip(bounds, (first, first - second), strict=True)
        covered.append([low <= truth <= high for (low, high), truth in pairs])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.025)


@pytest.mark.parametrize("images", [2, 3, 4])
def test_the_difference_of_two_accuracies_stays_within_100_points(images):
    right, wrong = np.zeros(images, OUTCOME), np.ones(images, OUTCOME)
    one, other = (estimate(CLASSIFICATION, [o], np.zeros(images), np.arange(images)) for o in (right, wrong))
    for pair in ((one, other), (one, one), (other, one)):
        low, high = difference_interval(*pair)
        assert -1 <= low < high <= 1


def test_a_gain_as_small_as_rounding_is_no_lead():
    errors = np.random.default_rng(0).uniform(size=200)
    groups = np.arange(200)
    assert lead_in_standard_errors(errors, errors * (1 - 1e-5), groups) == 0
    gains = errors / 100
    wanted = gains.mean() / (gains.std(ddof=1) / np.sqrt(200))
    assert lead_in_standard_errors(errors, errors - gains, groups) == pytest.approx(wanted)
