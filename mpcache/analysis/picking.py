"""Choosing the images that are worth labelling next, from their summaries.

Each pick is the image that adds the most to the coverage of the pool (known as MaxHerding). Once there are
labels, each image counts by a quick head's doubt about it (Uncertainty Herding). Every fifth pick is random,
so that there is a fair sample to hold out.
"""

import heapq
import random
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.data.dataset import Dataset, Item
from mpcache.data.groups import FILE_NAMES, group_numbers, group_source, with_guessed_groups
from mpcache.metrics.linalg import LeaveOneOut, gaussian_kernel_, most_similar
from mpcache.metrics.lookalikes import likely_retakes
from mpcache.metrics.scores import Estimate, interval
from mpcache.specs import Json

MOST_CANDIDATES = 10_000  # a sample of the pool, which bounds the time and the memory
RANDOM_EVERY = 5
LEAST_DOUBT = 0.1  # chosen on the suite's validation splits
FEWEST_LABELS = 10  # of a point on the curve of growth, and of the images that it is judged on
CURVE_POINTS = 4

Summaries = Callable[[list[Item]], Tensor]


class Pick(NamedTuple):
    item: Item
    suggested: str | None
    is_random: bool
    is_retake: bool  # no new subject was left


class QuickHead:
    """Kernel ridge regression, which also gives each of its own images an answer from the others."""

    def __init__(self, dataset: Dataset, summaries: Tensor) -> None:
        self.classes = np.array(dataset.classes, object)
        targets = torch.from_numpy(dataset.targets(dataset.items))
        self._fit = LeaveOneOut(
            summaries,
            lambda rows: F.one_hot(targets[rows], len(self.classes)).float(),
            group_numbers(dataset.items),
        )
        self.left_out = np.empty(len(targets), object)
        for rows, outputs in self._fit.batches():
            self.left_out[rows.numpy()] = self.classes[outputs.argmax(dim=1).numpy()]

    def answers(self, summaries: Tensor) -> tuple[np.ndarray, Tensor]:
        """Each image's class, and the doubt: 1 where two classes tie, and 0 where one has it all."""
        outputs = self._fit.predict(summaries)
        best = F.pad(outputs, (0, 1)).topk(2).values
        return self.classes[outputs.argmax(dim=1).numpy()], (1 - best[:, 0] + best[:, 1]).clamp(0, 1)


class Coverage:
    """The candidates, by what each would add. A gain can only fall, so most need not be computed again."""

    def __init__(self, summaries: Tensor, labelled: Tensor, weights: Tensor) -> None:
        centre = summaries.mean(dim=0)
        points = F.normalize(summaries - centre)  # whitening them did worse
        self._kernel = gaussian_kernel_(points @ points.T)
        self._weights = weights
        self._covered = torch.zeros(len(points))
        if len(labelled):
            nearest, _ = most_similar(points, F.normalize(labelled - centre), 1)
            self._covered = gaussian_kernel_(nearest[:, 0])
        self.consider(range(len(points)))

    def consider(self, rows: Iterable[int]) -> None:
        self._bounds = [(-self._gain(row), row) for row in rows]
        heapq.heapify(self._bounds)

    def add(self, row: int) -> None:
        self._covered = self._covered.maximum(self._kernel[row])

    def best(self, barred: set[int]) -> int:
        while True:
            _, row = heapq.heappop(self._bounds)
            if row in barred:
                continue
            entry = (-self._gain(row), row)
            if not self._bounds or entry <= self._bounds[0]:
                return row
            heapq.heappush(self._bounds, entry)

    def _gain(self, row: int) -> float:
        return float((self._kernel[row] - self._covered).clamp_(min=0) @ self._weights)


def pick_images(dataset: Dataset, summaries_of: Summaries, count: int, seed: int) -> list[Pick]:
    """The best come first. Copies of a labelled or picked image are never among them."""
    labelled = dataset.labelled
    taken = {item.content for item in labelled}
    free = (item for item in reversed(dataset.everything) if item.content not in taken)
    distinct = {item.content: item for item in free if item.split != "test"}
    generator = random.Random(f"{seed} {len(labelled)}")
    candidates = generator.sample(
        [distinct[key] for key in sorted(distinct)], min(len(distinct), MOST_CANDIDATES)
    )
    if not candidates:
        return []
    summaries = summaries_of(candidates)
    known = _known(dataset)
    of_known = summaries_of(known.items)
    suggested = np.full(len(candidates), None)
    weights = torch.ones(len(candidates))
    if len(known.classes) > 1:
        suggested, doubt = QuickHead(known, of_known).answers(summaries)
        weights = LEAST_DOUBT + doubt
    coverage = Coverage(summaries, of_known, weights)
    both = replace(dataset, items=candidates + labelled)
    subjects = _subjects(both, torch.cat([summaries, summaries_of(labelled)]))
    rows = _picked_rows(coverage, subjects, len(candidates))
    return [
        Pick(candidates[row], suggested[row], is_random, is_retake)
        for _, (row, is_random, is_retake) in zip(range(count), rows, strict=False)
    ]


def _known(dataset: Dataset) -> Dataset:
    """The labelled images that may be learned from."""
    return Dataset(dataset.root, [item for item in dataset.items if item.label and item.split != "test"])


def _subjects(dataset: Dataset, summaries: Tensor) -> list[set[Hashable]]:
    """For each image, the marks that it shares with its retakes: its group, and each pair of look-alikes."""
    # Copies are known by their names within a class, and a labelled one must be known among the others.
    items = [
        Item(item.path, "", "", "" if group_source(item) == FILE_NAMES else item.group, content=item.content)
        for item in dataset.items
    ]
    items = with_guessed_groups(replace(dataset, items=items)).items
    marks: list[set[Hashable]] = [{group} for group in group_numbers(items).tolist()]
    for pair in likely_retakes(items, summaries) if dataset.finds_groups else ():
        for row in pair:
            marks[row].add(pair)
    return marks


def _picked_rows(
    coverage: Coverage, subjects: list[set[Hashable]], count: int
) -> Iterator[tuple[int, bool, bool]]:
    """Yield each row, whether it is random, and whether it is a retake. Rows from `count` on have labels."""
    members = defaultdict(list)
    for row, marks in enumerate(subjects[:count]):
        for mark in marks:
            members[mark].append(row)
    barred = {row for marks in subjects[count:] for mark in marks for row in members.get(mark, ())}
    left = dict.fromkeys(range(count))  # the candidates are in a random order
    is_retake = False
    while left:
        if len(barred) == count:  # each subject gets another turn
            barred = set(range(count)) - left.keys()
            coverage.consider(left)
            is_retake = True
        is_random = (count - len(left) + 1) % RANDOM_EVERY == 0 and not is_retake
        row = next(row for row in left if row not in barred) if is_random else coverage.best(barred)
        coverage.add(row)
        barred.update(other for mark in subjects[row] for other in members[mark])
        del left[row]
        yield row, is_random, is_retake


def growth(dataset: Dataset, summaries_of: Summaries) -> list[Json]:
    """A quick head's top-1 with the first eighth, quarter and half of the labels, and with all.

    Each is judged on the images that were not chosen, and never by a head that has seen the image.
    """
    items = sorted(_known(dataset).items, key=lambda item: (item.batch, item.content))
    groups = group_numbers(items)
    is_fair = np.array([not item.is_chosen for item in items], bool)
    if is_fair.sum() < FEWEST_LABELS:
        return []
    summaries = summaries_of(items)
    labels = np.array([item.label for item in items], object)
    points = []
    for count in (len(items) // 2**halvings for halvings in reversed(range(CURVE_POINTS))):
        if count < FEWEST_LABELS:
            continue
        head = QuickHead(Dataset(dataset.root, items[:count]), summaries[:count])
        answers = np.concatenate([head.left_out, head.answers(summaries[count:])[0]])
        is_judged = is_fair.copy()
        is_judged[count:] &= ~np.isin(groups[count:], groups[:count])
        hits = (answers == labels)[is_judged].astype(float)
        if len(hits):
            draws = np.unique(groups[is_judged], return_inverse=True)[1]
            bounds = interval(Estimate(dataset.task, hits.mean(), hits, draws))
            points.append(
                {"labels": count, "top1": float(hits.mean()), "interval": bounds, "images": len(hits)}
            )
    return points
