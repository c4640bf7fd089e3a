"""Finding near-duplicates, and labels that the other images speak against."""

import json
from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.metrics.linalg import BLOCK, LeaveOneOut, Whitening, most_similar, thinned

# Whitening weakens what the images of a class share, and so leaves what is particular to one picture.
SHRINKAGE = 0.1
LEAST_SIMILARITY = 0.8
SHARPNESSES = (2, 4, 6, 8, 12, 16, 24, 32)  # candidates for turning ridge outputs into logits
SUSPECT_DEVIATIONS = 3
DEVIATIONS_IN_A_MEDIAN = 1.4826  # of normal errors: the standard deviation over the median absolute error


class Duplicate(NamedTuple):
    image: int
    original: int  # of the same split or an earlier one
    similarity: float


def near_duplicates(items: list[Item], summaries: Tensor) -> list[Duplicate]:
    """Pair each image with its nearest one in each split. Pairs across splits come first, closest first."""
    values = F.normalize(summaries)
    values -= values.mean(dim=0)
    whitening = Whitening.of(thinned(values).cpu(), SHRINKAGE).to(values.device)
    for block in values.split(BLOCK):
        block.copy_(F.normalize(whitening(block)))
    names = np.array([item.split for item in items])
    splits = [rows for name in SPLITS if len(rows := np.flatnonzero(names == name))]
    pairs = {}
    for earlier, later in combinations_with_replacement(splits, 2):
        similarities, nearest = most_similar(values[later], values[earlier], 1 + (earlier is later))
        for row, place in torch.nonzero(similarities >= LEAST_SIMILARITY).tolist():
            image = int(later[row])
            original = int(earlier[nearest[row, place]])
            if earlier is later:
                original, image = sorted((image, original))
            if image != original:
                is_copy = items[image].content == items[original].content
                pairs[image, original] = 1.0 if is_copy else min(1.0, float(similarities[row, place]))
    found = (Duplicate(*pair, similarity) for pair, similarity in pairs.items())
    return sorted(found, key=lambda pair: (names[pair.image] == names[pair.original], -pair.similarity))


class Doubt(NamedTuple):
    score: float  # higher is more suspect
    suggested: str | None  # a label as the dataset writes it, if the given one is suspect


def doubts_about(dataset: Dataset, summaries: Tensor) -> list[Doubt]:
    """One for each of the dataset's images, in their order."""
    targets = torch.from_numpy(dataset.targets(dataset.items)).to(summaries.device)
    judge = (
        _one_label
        if dataset.task.has_one_label
        else _several_labels
        if dataset.task.has_classes
        else _numbers
    )
    found = dict(judge(summaries, targets, dataset))
    return [found[row] for row in range(len(targets))]


def _one_label(summaries: Tensor, targets: Tensor, dataset: Dataset) -> Iterator[tuple[int, Doubt]]:
    """The score is the probability of the other classes together."""
    classes = dataset.classes
    sharpness = None
    for rows, outputs in LeaveOneOut(
        summaries, lambda rows: F.one_hot(targets[rows], len(classes)).float()
    ).batches():
        given = targets[rows]
        if sharpness is None:
            losses = {one: float(F.cross_entropy(outputs * one, given)) for one in SHARPNESSES}
            sharpness = min(losses, key=losses.__getitem__)
        surprise = F.cross_entropy(outputs * sharpness, given, reduction="none").cpu().double()
        columns = (rows, 1 - (-surprise).exp(), outputs.argmax(dim=1), given)
        for row, score, best, own in zip(*(column.tolist() for column in columns), strict=True):
            yield row, Doubt(score, None if best == own else classes[best])


def _several_labels(summaries: Tensor, targets: Tensor, dataset: Dataset) -> Iterator[tuple[int, Doubt]]:
    """The score is the largest gap between a label's 0 or 1 and its prediction."""
    classes = np.array(dataset.classes, object)
    for rows, outputs in LeaveOneOut(summaries, targets.__getitem__).batches():
        scores = (outputs * (1 - 2 * targets[rows]) + targets[rows]).amax(dim=1).clamp(min=0)
        for row, score, present in zip(
            rows.tolist(), scores.tolist(), (outputs > 0.5).cpu().numpy(), strict=True
        ):
            yield row, Doubt(score, dataset.task.make_label(classes[present]) if score > 0.5 else None)


def _numbers(summaries: Tensor, targets: Tensor, dataset: Dataset) -> Iterator[tuple[int, Doubt]]:
    """The score is the largest error of a target, in standard deviations of the usual errors."""
    # A mistyped number can be huge, and would otherwise spoil the predictions for all similar images.
    lowest, highest = torch.tensor(
        np.quantile(targets.cpu().numpy(), [0.01, 0.99], axis=0, method="nearest")
    ).to(targets)
    tamed = targets.clamp(lowest, highest)
    centre = tamed.mean(dim=0)
    spread = tamed.std(dim=0).clamp(min=torch.finfo().tiny)
    predicted = torch.empty_like(targets)
    for rows, outputs in LeaveOneOut(summaries, ((tamed - centre) / spread).__getitem__).batches():
        predicted[rows] = outputs * spread + centre
    errors = (predicted - targets).abs()
    usual = (DEVIATIONS_IN_A_MEDIAN * errors.median(dim=0).values).clamp(
        min=1e-6 * targets.abs().amax(dim=0) + 1e-30
    )
    scores = (errors / usual).amax(dim=1)
    for row, (score, values) in enumerate(zip(scores.tolist(), predicted.tolist(), strict=True)):
        rounded = [float(f"{value:.6g}") for value in values]
        yield row, Doubt(score, json.dumps(rounded) if score > SUSPECT_DEVIATIONS else None)
