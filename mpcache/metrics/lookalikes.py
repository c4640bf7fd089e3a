"""Finding retakes of one subject by their summaries.

Two images of the same label are linked if they are clearly nearer to each other than to their other
neighbours. Images of different labels are never retakes, so their distances show how near chance comes.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from scipy.cluster.hierarchy import DisjointSet
from torch import Tensor

from mpcache.cache.reader import Cache
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.groups import (
    COLUMN,
    DICOM,
    FILE_NAMES,
    group_numbers,
    group_source,
    is_guess,
    with_guessed_groups,
)
from mpcache.data.splits import HoldOut, assign_splits
from mpcache.metrics.linalg import ParticularSpace, most_similar

# These were chosen on the suite's validation splits, and on retakes that were made from its images.
SHRINKAGE = 3
NEIGHBOURS = 30  # the distance to the last of them is an image's unit of distance
IMAGES_PER_NEIGHBOUR = 6  # a small dataset takes fewer
FEWEST_NEIGHBOURS = 4
LARGEST_DISTANCE = 0.82
CHANCE = 0.08  # at most this part of the images may lie that near to one of another label
# Fractions of that limit. A link across splits is reported as a leak, so it must be sure, or else likely and
# one of more than chance gives.
SURE = 0.6
LIKELY = 0.8
FEWEST_LEAKS = 3
CROSSED = 0.25  # if more images than this have a sure look-alike in another guessed group, the guess is false
SMALLEST_UNIT = 0.01  # below this, distances are rounding errors
# Links that are not sure must not swallow a class: a group may have this part of it, or this many images.
LARGEST_SHARE = 0.35
USUAL_SIZE = 20


class Neighbours(NamedTuple):
    distances: np.ndarray  # [images, neighbours], nearest first
    rows: np.ndarray
    units: np.ndarray

    @classmethod
    def find(cls, points: Tensor, among: Tensor, their_units: np.ndarray | None = None) -> Self:
        """Without `their_units`, the points are searched among themselves."""
        count = min(NEIGHBOURS, len(among) // IMAGES_PER_NEIGHBOUR)
        similarities, rows = (values.cpu().numpy() for values in most_similar(points, among, count + 1))
        distances = np.sqrt(2 - 2 * similarities.clip(-1, 1))
        units = distances[:, -1].clip(SMALLEST_UNIT)
        others = units if their_units is None else their_units
        return cls(distances / np.sqrt(units[:, None] * others[rows]), rows, units)


def with_lookalikes(dataset: Dataset, summaries_of: Callable[[list[Item]], Tensor]) -> Dataset:
    """Give each image the number of its look-alikes. The other splits have no say in those of training."""
    training = list(_distinct(dataset)["train"].values())
    search = None
    if _are_enough(training):
        search = _Search(training, summaries_of(training), dataset.task.has_one_label)
        if crossed := search.crossed_sources():
            dataset = with_guessed_groups(replace(dataset, false_guesses=[*dataset.false_guesses, *crossed]))
    parts = _distinct(dataset)
    numbers = {}
    first = 1
    for split, part in parts.items():
        items = list(part.values())
        found = first + np.arange(len(items))
        if search and split == "train":
            found = search.of_training(items)
        elif search and items:
            found = search.held_out(items, summaries_of(items), first)
        numbers[split] = dict(zip(part, found.tolist(), strict=True))
        first += len(items)
    items = [item._replace(lookalike=numbers[item.given_split][item.content]) for item in dataset.items]
    return replace(dataset, items=items)


def likely_retakes(items: list[Item], summaries: Tensor) -> list[tuple[int, int]]:
    """The rows of pairs that seem to show one subject, for images that have no labels to go by."""
    if not _are_enough(items):
        return []
    points = ParticularSpace(summaries, SHRINKAGE).points(summaries)
    neighbours = Neighbours.find(points, points)
    rows, places = np.nonzero(neighbours.distances < LIKELY * LARGEST_DISTANCE)
    pairs = zip(rows.tolist(), neighbours.rows[rows, places].tolist(), strict=True)
    return [(row, other) for row, other in pairs if not (_has_id(items[row]) and _has_id(items[other]))]


def _distinct(dataset: Dataset) -> dict[str, dict[bytes, Item]]:
    """One of each image in each split, in an order that survives renaming. Training keeps its numbers."""
    parts: dict[str, dict[bytes, Item]] = {split: {} for split in SPLITS}
    for item in sorted(dataset.items, key=lambda item: (item.content, item.label)):
        known = max(0, item.lookalike) if item.given_split == "train" else 0
        parts[item.given_split].setdefault(item.content, item._replace(lookalike=known))
    return parts


def regrouped(dataset: Dataset, hold_out: HoldOut, summaries_of: Callable[[list[Item]], Tensor]) -> Dataset:
    """Search for look-alikes, and hold out anew. Only the images of an earlier search keep their side."""
    if not dataset.needs_lookalikes:
        return dataset
    settled = [item for item in dataset.items if item.lookalike]
    given = [item._replace(split=item.given_split, auto_split=False) for item in dataset.items]
    unsplit = with_guessed_groups(replace(dataset, items=given))
    return assign_splits(with_lookalikes(unsplit, summaries_of), hold_out, settled)


def grouped_dataset(cache: Cache) -> Dataset:
    """A cache's dataset. If an earlier release or a stopped command left it unsearched, that is made up."""
    catalog = cache.catalog
    return regrouped(
        catalog.dataset, catalog.hold_out, lambda items: torch.from_numpy(cache.summaries(items))
    )


class _Search:
    """The training images, and their look-alikes among themselves."""

    def __init__(self, items: list[Item], summaries: Tensor, has_one_label: bool) -> None:
        self._has_one_label = has_one_label
        self._items = items
        self._space = ParticularSpace(summaries, SHRINKAGE)
        self._points = self._space.points(summaries)
        self._neighbours = Neighbours.find(self._points, self._points)
        labels = np.unique([item.label for item in items], return_inverse=True)[1]
        is_other = labels[self._neighbours.rows] != labels[:, None]
        by_chance = np.quantile(np.where(is_other, self._neighbours.distances, 1).min(axis=1), CHANCE)
        self._limit = float(np.clip(by_chance, LARGEST_DISTANCE / 2, LARGEST_DISTANCE))

    def crossed_sources(self) -> list[str]:
        """The guesses whose groups part many sure look-alikes, as a folder for each exposure does."""
        items = self._items
        links = _links(items, items, self._neighbours, SURE * self._limit)
        parted = {
            row for row, other in links if items[row].group != items[other].group and items[other].group
        }
        guesses = {row: group_source(item) for row, item in enumerate(items) if is_guess(item)}
        crossings = Counter(source for row, source in guesses.items() if row in parted)
        sizes = Counter(guesses.values())
        # Copies of one picture stay copies, though their originals are retakes.
        return [
            source for source in sizes if source != FILE_NAMES and crossings[source] > CROSSED * sizes[source]
        ]

    def of_training(self, items: list[Item]) -> np.ndarray:
        """`items` are the same images, with their final groups."""
        self._items = items
        self.numbers = 1 + self._joined(items, self._neighbours)
        return self.numbers

    def held_out(self, items: list[Item], summaries: Tensor, first: int) -> np.ndarray:
        """Number another split's images from `first` on. One like a training image takes its number."""
        points = self._space.points(summaries)
        numbers = first + np.arange(len(items))
        if _are_enough(items):
            numbers = first + self._joined(items, Neighbours.find(points, points))
        across = Neighbours.find(points, self._points, self._neighbours.units)
        links = _links(items, self._items, across, LIKELY * self._limit)
        if len(dict(links)) <= FEWEST_LEAKS + 2 * CHANCE * len(items):
            links = _links(items, self._items, across, SURE * self._limit)
        # Names may start anew in each split, so only an id can say that two of these are different subjects.
        links = [pair for pair in links if not (_has_id(items[pair[0]]) and _has_id(self._items[pair[1]]))]
        for row, other in reversed(links) if len(dict(links)) >= FEWEST_LEAKS else ():
            numbers[row] = self.numbers[other]
        return numbers

    def _joined(self, items: list[Item], neighbours: Neighbours) -> np.ndarray:
        """Follow the links, the shortest first. Return a number for each image that its look-alikes share.

        The groups of an earlier search stay, and only a new image that is surely like both joins two of them.
        """
        class_sizes = Counter(item.label for item in items)
        related = _as_sets(group_numbers(items).tolist())
        alike = _as_sets([item.lookalike or -row for row, item in enumerate(items)])
        settled = {related[row] for row, item in enumerate(items) if item.lookalike}
        sizes = Counter(item.group for item in items if item.group and group_source(item) != FILE_NAMES)
        has_subject = [sizes[item.group] > 1 for item in items]
        for limit in (SURE * self._limit, self._limit):
            for row, other in _links(items, items, neighbours, limit):
                size = class_sizes[items[row].label] if self._has_one_label else len(items)
                largest = min(max(LARGEST_SHARE * size, USUAL_SIZE), size - 1)
                are_settled = [related[row] in settled, related[other] in settled]
                is_too_large = related.subset_size(row) + related.subset_size(other) > largest
                if has_subject[row] and has_subject[other]:
                    continue
                are_picked = items[row].batch and items[other].batch  # `suggest` has kept likely ones apart
                if limit == self._limit and (is_too_large or all(are_settled) or are_picked):
                    continue
                if not (items[row].lookalike and items[other].lookalike) and related.merge(row, other):
                    alike.merge(row, other)
                    settled.update([related[row]] if any(are_settled) else [])
        return np.array([alike[row] for row in range(len(items))])


def _as_sets(numbers: list[int]) -> DisjointSet:
    sets = DisjointSet(range(len(numbers)))
    first_rows: dict[int, int] = {}
    for row, number in enumerate(numbers):
        sets.merge(row, first_rows.setdefault(number, row))
    return sets


def _are_enough(items: list[Item]) -> bool:
    return len(items) >= FEWEST_NEIGHBOURS * IMAGES_PER_NEIGHBOUR


def _has_id(item: Item) -> bool:
    return bool(item.group) and group_source(item) in (COLUMN, DICOM)


def _links(
    items: list[Item], others: list[Item], neighbours: Neighbours, limit: float
) -> list[tuple[int, int]]:
    """The rows of each near pair of the same label, the nearest first."""
    rows, places = np.nonzero(neighbours.distances < limit)
    order = np.argsort(neighbours.distances[rows, places], stable=True)
    pairs = np.column_stack([rows, neighbours.rows[rows, places]])[order].tolist()
    return [(row, other) for row, other in pairs if items[row].label == others[other].label]
