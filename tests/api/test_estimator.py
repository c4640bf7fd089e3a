"""`MomentProbeClassifier` in scikit-learn's tools."""

import gc
import pickle
from pathlib import Path

import numpy as np
import pytest
import tiny
from PIL import Image
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score

import mpcache
from mpcache import MomentProbeClassifier, MpcacheError
from mpcache.backbones.backbone import Backbone

Y = np.array(list(tiny.COLOURS) * 10)
X = np.stack([tiny.picture(seed, colour) for seed, colour in enumerate(Y)])


def estimator(**options):
    return MomentProbeClassifier(**tiny.BACKBONE, epochs=3, device="cpu", **options)


def test_searches_pass_each_image_through_the_backbone_once(monkeypatch):
    forward, seen = Backbone.forward, []

    def counting(self, images):
        seen.extend(image for image in images if image.any())  # a blank one measures the shapes
        return forward(self, images)

    monkeypatch.setattr(Backbone, "forward", counting)
    model = estimator()
    assert cross_val_score(model, X, Y, cv=3).min() == 1
    search = GridSearchCV(model, {"head": ["mp", "linear"]}, cv=2, scoring="neg_log_loss").fit(X, Y)
    assert search.predict(X).tolist() == Y.tolist()
    assert len(seen) == len({image.numpy().tobytes() for image in seen}) <= 60  # in either framing


def test_a_pickle_and_a_saved_run_predict_as_the_estimator_does():
    paths = [str(tiny.save(Image.fromarray(x), Path(f"{n}.png"))) for n, x in enumerate(X)]
    numbers = np.array([100, -5, 20] * 10)
    model = estimator().fit(paths, numbers)
    wanted, stored, folder = model.predict_proba(X), pickle.dumps(model), model._features.path
    model.save("run")
    del model
    gc.collect()
    assert not folder.exists()
    again = pickle.loads(stored)
    np.testing.assert_allclose(again.predict_proba(paths), wanted, atol=1e-5)
    assert again.predict(X).tolist() == numbers.tolist()
    assert [int(one["label"]) for one in mpcache.load("run").predict(X)] == numbers.tolist()


def test_several_labels_work_and_numbers_are_refused():
    marks = np.column_stack([Y == "red", np.zeros(30), Y != "blue"]).astype(int)
    assert estimator(head="linear").fit(X, marks).predict(X).tolist() == marks.tolist()
    with pytest.raises(MpcacheError, match="For regression"):
        estimator().fit(X, np.linspace(0, 1, 30))
    with pytest.raises(NotFittedError):
        estimator().predict(X)
