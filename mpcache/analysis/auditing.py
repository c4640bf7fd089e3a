"""Searching a cache for wrong labels and near-duplicates, and writing what a person needs to mend them."""

import json
import shlex
from collections.abc import Iterator
from itertools import combinations_with_replacement
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.cache.reader import Cache
from mpcache.config.inputs import DECIMAL_MARKS
from mpcache.data.checks import dataset_warnings
from mpcache.data.dataset import SPLITS, Dataset, Item
from mpcache.data.groups import group_numbers
from mpcache.errors import MpcacheError
from mpcache.metrics.linalg import LeaveOneOut, ParticularSpace, most_similar
from mpcache.metrics.lookalikes import grouped_dataset
from mpcache.report.cells import inert_label, inert_path, table_to_edit
from mpcache.report.documents import versioned_json
from mpcache.report.templates import TEMPLATES, thumbnail
from mpcache.runs.run import PAGE
from mpcache.runtime import files
from mpcache.runtime.display import label_text
from mpcache.runtime.host import keep_freed_memory
from mpcache.runtime.outputs import FolderKind, claim
from mpcache.runtime.progress import warn
from mpcache.specs import Json, Preprocessing

SHRINKAGE = 0.1
LEAST_SIMILARITY = 0.8
SHARPNESSES = (2, 4, 6, 8, 12, 16, 24, 32)  # candidates for turning ridge outputs into logits
SUSPECT_DEVIATIONS = 3
DEVIATIONS_IN_A_MEDIAN = 1.4826  # of normal errors: the standard deviation over the median absolute error

MOST_SUSPECTS = 120
MOST_PAIRS = 48
TABLE = "labels.csv"
RECORD = "audit.json"
AUDIT = FolderKind("an audit", record=RECORD, keys=("suspects", "table_sha256"), names=(RECORD, PAGE))


class Duplicate(NamedTuple):
    image: int
    original: int  # of the same split or an earlier one
    similarity: float


def near_duplicates(items: list[Item], summaries: Tensor) -> list[Duplicate]:
    """Pair each image with its nearest one in each split. Pairs across splits come first, closest first."""
    values = ParticularSpace(summaries, SHRINKAGE).points(summaries)
    names = np.array([item.split for item in items])
    splits = [np.flatnonzero(names == name) for name in SPLITS if name in names]
    pairs = {}
    for earlier, later in combinations_with_replacement(splits, 2):
        count = 2 if earlier is later else 1  # in its own split, an image finds itself too
        queries = values[later]
        similarities, nearest = most_similar(queries, queries if earlier is later else values[earlier], count)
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


Doubts = Iterator[tuple[int, Doubt]]  # with each image's row


def doubts_about(dataset: Dataset, summaries: Tensor) -> list[Doubt]:
    """One for each of the dataset's images, in their order."""
    targets = torch.from_numpy(dataset.targets(dataset.items)).to(summaries.device)
    groups = group_numbers(dataset.items)
    if dataset.task.has_one_label:
        found = dict(_one_label(summaries, targets, groups, dataset))
    elif dataset.task.has_classes:
        found = dict(_several_labels(summaries, targets, groups, dataset))
    else:
        found = dict(_numbers(summaries, targets, groups))
    return [found[row] for row in range(len(targets))]


def _one_label(summaries: Tensor, targets: Tensor, groups: np.ndarray, dataset: Dataset) -> Doubts:
    """The score is the probability of the other classes together, as if none were commoner than the label."""
    classes = dataset.classes
    sharpness = None
    sizes = targets.bincount(minlength=len(classes))
    pairs = torch.from_numpy(groups).to(targets) * len(classes) + targets
    _, pair_of, in_group = pairs.unique(return_inverse=True, return_counts=True)
    examples = sizes[targets] - in_group[pair_of]  # of its class, from which an image is predicted
    fitted = LeaveOneOut(summaries, lambda rows: F.one_hot(targets[rows], len(classes)).float(), groups)
    for rows, outputs in fitted.batches():
        given = targets[rows]
        if sharpness is None:
            losses = {scale: float(F.cross_entropy(outputs * scale, given)) for scale in SHARPNESSES}
            sharpness = min(losses, key=losses.__getitem__)
        advantages = (sizes / examples[rows, None].clamp_min(1)).clamp_min(1).scatter(1, given[:, None], 1)
        logits = outputs * sharpness - advantages.log()
        surprise = F.cross_entropy(logits, given, reduction="none").cpu().double()
        # A class of one subject cannot be predicted at all. One of a single image may be a typing mistake.
        is_judged = (examples[rows] > 0) | (sizes[given] == 1)
        is_suspect = is_judged & (logits.argmax(dim=1) != given)
        columns = (rows, (1 - (-surprise).exp()) * is_judged.cpu(), logits.argmax(dim=1), is_suspect)
        for row, score, best, suspect in zip(*(column.tolist() for column in columns), strict=True):
            yield row, Doubt(score, classes[best] if suspect else None)


def _several_labels(summaries: Tensor, targets: Tensor, groups: np.ndarray, dataset: Dataset) -> Doubts:
    """The score is the largest gap between a label's 0 or 1 and its prediction."""
    classes = np.array(dataset.classes, object)
    # A rare label is predicted too low, which must not count against the images that have it.
    allowance = (0.5 / targets.mean(dim=0).clamp(min=1e-9)).clamp(min=1).sqrt()
    for rows, plain in LeaveOneOut(summaries, targets.__getitem__, groups).batches():
        outputs = torch.where(targets[rows] > 0, plain.clamp(min=0) * allowance, plain)
        scores = (outputs * (1 - 2 * targets[rows]) + targets[rows]).amax(dim=1).clamp(min=0)
        is_present = (outputs > 0.5).cpu().numpy()
        for row, score, present in zip(rows.tolist(), scores.tolist(), is_present, strict=True):
            yield row, Doubt(score, dataset.task.make_label(classes[present]) if score > 0.5 else None)


def _numbers(summaries: Tensor, targets: Tensor, groups: np.ndarray) -> Doubts:
    """The score is the largest error of a target, in standard deviations of the usual errors."""
    # A mistyped number can be huge, and would otherwise spoil the predictions for all similar images.
    bounds = np.quantile(targets.cpu().numpy(), [0.01, 0.99], axis=0, method="nearest")
    tamed = targets.clamp(*torch.tensor(bounds).to(targets))
    centre = tamed.mean(dim=0)
    spread = tamed.std(dim=0).clamp(min=torch.finfo().tiny)
    predicted = torch.empty_like(targets)
    for rows, outputs in LeaveOneOut(summaries, ((tamed - centre) / spread).__getitem__, groups).batches():
        predicted[rows] = outputs * spread + centre
    errors = (predicted - targets).abs()
    smallest = 1e-6 * targets.abs().amax(dim=0) + 1e-30
    usual = (DEVIATIONS_IN_A_MEDIAN * errors.median(dim=0).values).clamp(min=smallest)
    scores = (errors / usual).amax(dim=1)
    for row, (score, values) in enumerate(zip(scores.tolist(), predicted.tolist(), strict=True)):
        rounded = [float(f"{value:.6g}") for value in values]
        yield row, Doubt(score, json.dumps(rounded) if score > SUSPECT_DEVIATIONS else None)


def label_table(
    dataset: Dataset, order: list[int], doubts: list[Doubt], duplicates: list[Duplicate], decimal_comma: bool
) -> bytes:
    items = dataset.items
    original_of = {pair.image: pair.original for pair in reversed(duplicates)}
    has_groups = any(item.group for item in items)
    names = ["label"] if dataset.task.has_classes else dataset.quantities
    others = ["suggested"] if dataset.task.has_classes else [f"suggested_{name}" for name in names]

    def cells(label: str | None) -> list[object]:
        if label is None:
            return [None] * len(names)
        if dataset.task.has_classes:
            return [inert_label(label)]
        numbers = json.loads(label)
        return (
            [inert_label(str(number).replace(".", ",")) for number in numbers] if decimal_comma else numbers
        )

    def row(index: int) -> Json:
        item = items[index]
        doubt = doubts[index]
        given = dict(zip(map(inert_label, names), cells(item.label), strict=True))
        whole = {
            "path": inert_path(item.path),
            **given,
            **dict(zip(others, cells(doubt.suggested), strict=True)),
            "suspicion": round(doubt.score, 6),
            "split": item.split,
            **({"group": inert_label(item.group)} if has_groups else {}),
            "duplicate_of": inert_path(items[original_of[index]].path) if index in original_of else None,
        }
        return whole | given  # a target keeps its column, even if one of ours has its name

    return table_to_edit(list(map(row, order)))


def audit_page(results: Json, dataset: Dataset, preprocessing: Preprocessing) -> bytes:
    """The page on which a person reviews suspect labels and near-duplicates."""
    items = {item.path: item for item in dataset.items}
    html = TEMPLATES.get_template("audit.html").render(
        **results,
        shown_suspects=results["suspects"][:MOST_SUSPECTS],
        shown_pairs=results["duplicates"][:MOST_PAIRS],
        command_line=results["command"] and shlex.join(["mpcache", *results["command"]]),
        picture=lambda path: thumbnail(dataset, items[path], preprocessing),
        label_text=label_text,
    )
    return html.encode()


def audit_cache(path: Path, folder: Path, root: Path | None, device: torch.device, force: bool) -> Json:
    files.require_cache_path(path)
    cache = Cache(path)
    cache.require_labels()
    dataset = grouped_dataset(cache).located(root)
    if len({item.label for item in dataset.items}) < 2:
        raise MpcacheError(f"All images of {path} have the same label, so none can be told to be wrong.")
    keep_freed_memory()
    command = ["extract", str(folder / TABLE), "-o", str(path)]
    if root:
        command += ["--root", str(root)]
    with claim(folder, AUDIT, force) as output:
        items = dataset.items
        summaries = torch.from_numpy(cache.summaries(items)).to(device)
        doubts = doubts_about(dataset, summaries)
        duplicates = near_duplicates(items, summaries)
        order = sorted(range(len(items)), key=lambda i: (doubts[i].suggested is None, -doubts[i].score))
        warnings = dataset_warnings(dataset, is_balanced=True)
        warn(warnings)
        suspects = []
        for index in order:
            score, suggested = doubts[index]
            if suggested is not None:
                suggestion = {"suggested": dataset.plain_label(suggested), "score": score}
                suspects.append(_described(items[index], dataset) | suggestion)
        results = {
            "cache": str(path),
            "report": str(folder / PAGE),
            "table": str(folder / TABLE),
            "command": None if dataset.memory else command,
            "task": dataset.task.name,
            "images": len(items),
            "suspects": suspects,
            "duplicates": [
                {
                    "images": [_described(items[i], dataset) for i in (original, image)],
                    "similarity": similarity,
                    "across_splits": items[image].split != items[original].split,
                }
                for image, original, similarity in duplicates
            ],
            "warnings": warnings,
        }
        # `extract` remembers --decimal-mark, and would read a point as lying between thousands.
        decimal_comma = DECIMAL_MARKS.get(cache.catalog.source.get("options", {}).get("decimal_mark")) == ","
        table = label_table(dataset, order, doubts, duplicates, decimal_comma)
        page = audit_page(results, dataset, cache.layout.backbone.preprocessing)
        output.write({TABLE: table, PAGE: page, RECORD: versioned_json(results)})
    return results


def _described(item: Item, dataset: Dataset) -> Json:
    return {"path": item.path, "split": item.split, "label": dataset.plain_label(item.label)}
