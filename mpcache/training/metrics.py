"""Accuracy figures. Logits are reduced batch by batch, so memory does not grow with the classes."""

import numpy as np

from mpcache.errors import MpcacheError

UNKNOWN_CLASS = -1  # labels at or below this are classes that the model lacks; they count as wrong
NEVER = np.iinfo(np.int64).max


def require_finite(logits: np.ndarray) -> None:
    if not np.isfinite(logits).all():
        raise MpcacheError("The model gives logits that are not finite. Use float32, or train it again.")


def places_of_labels(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """How many classes come before the true one, for logits [..., images, classes]. Ties go as in argmax."""
    require_finite(logits)
    true = logits[..., np.arange(len(labels)), labels.clip(0), None]
    ahead = (logits > true) | ((logits == true) & (np.arange(logits.shape[-1]) < labels[:, None]))
    return np.where(labels > UNKNOWN_CLASS, ahead.sum(axis=-1), NEVER)


def accuracies(places: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Balanced accuracy is the mean recall of the classes that the split has."""
    _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    return {
        "top1": float((places == 0).mean()),
        "top5": float((places < 5).mean()),
        "balanced_accuracy": float((np.bincount(classes, places == 0) / sizes).mean()),
    }


def class_indices(labels: list[str], classes: list[str]) -> np.ndarray:
    """Classes are matched by name. Each unknown name gets a negative index of its own."""
    index = {name: position for position, name in enumerate(classes)}
    index |= {name: UNKNOWN_CLASS - n for n, name in enumerate(sorted(set(labels) - index.keys()))}
    return np.array([index[label] for label in labels], np.int64)
