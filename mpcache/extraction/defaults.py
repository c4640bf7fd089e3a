"""The settings that are chosen from the images: a window for deep ones, and the framing."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.blocks import find_blocks
from mpcache.backbones.loading import with_given_settings
from mpcache.config.inputs import BackboneConfig
from mpcache.data.dataset import Dataset, Item
from mpcache.data.formats import pillow_settings
from mpcache.data.groups import group_numbers, with_guessed_groups
from mpcache.data.images.loader import fit
from mpcache.data.images.rgb import window_for
from mpcache.data.scan import with_any_window
from mpcache.errors import MpcacheError
from mpcache.extraction.rows import cpu_streams
from mpcache.features import Features
from mpcache.heads.ridge import RidgeProbe
from mpcache.metrics.linalg import LeaveOneOut
from mpcache.metrics.lookalikes import with_lookalikes
from mpcache.metrics.scores import lead_in_standard_errors
from mpcache.runtime.devices import backbone_batch_size, computing_in, resolve_precision
from mpcache.runtime.host import keep_freed_memory
from mpcache.runtime.progress import log, progress
from mpcache.specs import WHOLE_FRAME, Json, Preprocessing, sides, size_text

SKIPS_THE_PILOT = ("resize_mode", "crop_pct", "recipe")
IMAGES_FOR_A_WINDOW = 200
# Each framing may cost as much as this many images do in the whole backbone. Four times as many images in a
# quarter of its blocks tell the framings apart more surely.
PILOT_BUDGET = 120
MOST_PILOT_IMAGES = 4 * PILOT_BUDGET
FEWEST_PILOT_IMAGES = 16
PER_CLASS = 6  # leave-one-out needs several images of a class, so a pilot may leave out some classes
CLEAR_LEAD = 1.5  # in standard errors


def choose_settings(dataset: Dataset, backbone: Backbone, requested: Json, device: torch.device) -> Json:
    """Return the settings of BackboneConfig that the images call for, among those that were not requested."""
    chosen = Json()
    preprocessing = backbone.spec.preprocessing
    window = None if preprocessing.window else _choose_window(dataset, preprocessing)
    if window:
        log.info(
            "Window: %g becomes black and %g white, from the images' percentiles. --window sets it.", *window
        )
        chosen["window"] = list(window)
        preprocessing = replace(preprocessing, window=window)
    if not runs_pilot(preprocessing, requested):
        return chosen
    precision = resolve_precision(requested.get("precision", "auto"), device)
    has_blocks = find_blocks(backbone.model, preprocessing.crop) is not None
    sample = pilot_sample(dataset, MOST_PILOT_IMAGES if has_blocks else PILOT_BUDGET)
    [lead] = run_pilot(dataset, sample, _framings(backbone, preprocessing, sample), device, precision)
    if lead > CLEAR_LEAD:
        log.info("Framing: the centre crop, which beat the whole frame in a pilot on %d images.", len(sample))
        return chosen
    log.info(
        "Framing: the whole image, squashed to %s, since %s. --resize-mode shortest crops instead.",
        size_text(preprocessing.crop),
        f"the centre crop was no better in a pilot on {len(sample)} images"
        if sample
        else "no pilot can judge a crop",
    )
    return chosen | WHOLE_FRAME


def runs_pilot(preprocessing: Preprocessing, requested: Json) -> bool:
    return not (preprocessing.keeps_whole_frame or any(name in requested for name in SKIPS_THE_PILOT))


def apply_settings(backbone: Backbone, settings: Json) -> None:
    preprocessing = with_given_settings(backbone.spec.preprocessing, BackboneConfig.build(settings))
    backbone.spec = replace(backbone.spec, preprocessing=preprocessing)


def _choose_window(dataset: Dataset, preprocessing: Preprocessing) -> tuple[float, float] | None:
    deep = set(dataset.deep)
    items = [item for item in dataset.everything if item.path in deep]
    items = [item for item in items if item.split != "test"] or items
    ranges = []
    for item in _by_content(items)[:IMAGES_FOR_A_WINDOW]:
        with suppress(MpcacheError):  # it is reported with the other unreadable files
            ranges.append(dataset.reader.decode(item.path, with_any_window(preprocessing)).used_range)
    known = [used for used in ranges if used]
    # Floats in memory are mostly 8-bit pictures, scaled or normalised, which will come as files later.
    if dataset.memory:
        known = [used for used in known if 1 < used.shown < math.inf]
    return window_for(known)


def _by_content(items: list[Item]) -> list[Item]:
    """One of each image, in an order that mixes the classes and survives renaming."""
    return [item for _, item in sorted({item.content: item for item in items}.items())]


def pilot_sample(dataset: Dataset, count: int) -> list[Item]:
    items = _by_content([item for item in dataset.items if item.label and item.split != "test"])
    if dataset.task.has_one_label and len(items) > count:
        classes = defaultdict(list)
        for item in items:
            classes[item.label].append(item)
        large_first = sorted(classes.values(), key=lambda members: len(members) < PER_CLASS)
        taken = large_first[: count // PER_CLASS]
        ranked = [(rank, item) for members in taken for rank, item in enumerate(members)]
        items = [item for _, item in sorted(ranked, key=lambda pair: pair[0])]
    items = items[:count]
    return items if len(items) >= FEWEST_PILOT_IMAGES and len({item.label for item in items}) > 1 else []


class Entrant(NamedTuple):
    """One way to turn images into features, in a pilot."""

    backbone: Backbone
    preprocessing: Preprocessing
    blocks: Sequence[int]  # they are tried alone and together; if there is none, the backbone's own features
    with_moments: bool = False  # summaries alone would favour a backbone that was trained on labels
    handicap: float = 1  # a factor on its errors

    def features(self, pixels: Tensor) -> list[Features]:
        """Each block's, on the CPU. The tokens are kept only for their moments, and in half the memory."""
        kept = slice(None if self.with_moments else 0)
        found = self.backbone.features_of_blocks(pixels, self.blocks)
        return [
            Features(summary.float().cpu(), tokens[:, kept].bfloat16().cpu()) for summary, tokens in found
        ]


def _framings(backbone: Backbone, cropped: Preprocessing, sample: list[Item]) -> list[Entrant]:
    """The whole frame and the crop, with as many of the blocks as the budget allows."""
    blocks = find_blocks(backbone.model, cropped.crop)
    numbers = []
    if blocks is not None and len(sample) > PILOT_BUDGET:
        numbers = [max(1, len(blocks) * PILOT_BUDGET // len(sample))]
    return [Entrant(backbone, framing, numbers) for framing in (cropped.with_whole_frame(), cropped)]


def run_pilot(
    dataset: Dataset, sample: list[Item], entrants: list[Entrant], device: torch.device, precision: str
) -> list[float]:
    """By how many standard errors each later entrant's error on left-out groups is below the first one's."""

    @torch.no_grad()  # each stream has its own mode
    def summarise(batch: list[Item]) -> tuple[list[Item], list[list[Features]]]:
        framed = _framed(dataset, batch, [entrant.preprocessing for entrant in entrants])
        found = []
        for entrant, pixels in zip(entrants, zip(*framed.values(), strict=True), strict=False):
            with computing_in(precision, device):
                found.append(entrant.features(torch.from_numpy(np.stack(pixels)).to(device)))
        return list(framed), found

    size = backbone_batch_size(device)
    batches = [sample[start : start + size] for start in range(0, len(sample), size)]
    items: list[Item] = []
    outputs = []
    keep_freed_memory()
    for entrant in entrants:
        entrant.backbone.to(device)
    with progress("Running a pilot", len(sample)) as advance, cpu_streams(device) as map_all:
        for batch, (readable, found) in zip(batches, map_all(summarise, batches), strict=True):
            items += readable
            outputs += [found] if readable else []
            advance(len(batch))
    for entrant in entrants:
        entrant.backbone.cpu()
    by_entrant = [list(map(_concatenated, zip(*parts, strict=True))) for parts in zip(*outputs, strict=True)]
    is_finite = all(block.summary.isfinite().all() for blocks in by_entrant for block in blocks)
    if len(items) < FEWEST_PILOT_IMAGES or not is_finite:
        return [0.0] * (len(entrants) - 1)
    sampled = replace(dataset, items=items)
    targets = _dense_targets(sampled)
    groups = _sample_groups(sampled, _joined([blocks[-1].summary for blocks in by_entrant]))
    errors = []
    for entrant, blocks in zip(entrants, by_entrant, strict=True):
        tried = list(map(_ridge_inputs, blocks))
        tried += [_joined(tried)] if len(tried) > 1 else []
        least = min((_left_out_errors(inputs, targets, groups) for inputs in tried), key=torch.mean)
        errors.append(entrant.handicap * least.numpy())
    return [lead_in_standard_errors(errors[0], of_rival, groups) for of_rival in errors[1:]]


def _concatenated(batches: Sequence[Features]) -> Features:
    return Features(*map(torch.cat, zip(*batches, strict=True)))


def _ridge_inputs(block: Features) -> Tensor:
    if block.tokens.shape[1] < 2:
        return block.summary
    return _joined([block.summary, RidgeProbe.moments_of(block.tokens)])


def _joined(summaries: list[Tensor]) -> Tensor:
    return torch.cat([F.normalize(values - values.mean(0)) for values in summaries], 1)


def _framed(
    dataset: Dataset, items: list[Item], framings: list[Preprocessing]
) -> dict[Item, list[np.ndarray]]:
    """Each readable image in each framing."""
    largest = max(framings, key=lambda framing: max(sides(framing.resize)))
    framed = {}
    with pillow_settings():
        for item in items:
            with suppress(MpcacheError):
                image = dataset.reader.decode(item.path, largest).image
                framed[item] = [fit(image, framing) for framing in framings]
    return framed


def _sample_groups(sample: Dataset, summaries: Tensor) -> np.ndarray:
    """Number the related images of a sample that has one of each, whatever their splits."""
    sample = with_guessed_groups(replace(sample, items=[item._replace(split="") for item in sample.items]))
    rows = {item.content: row for row, item in enumerate(sample.items)}
    if sample.finds_groups:
        sample = with_lookalikes(sample, lambda items: summaries[[rows[item.content] for item in items]])
    return group_numbers(sample.items)


def _dense_targets(dataset: Dataset) -> Tensor:
    targets = torch.from_numpy(dataset.targets(dataset.items))
    if dataset.task.has_one_label:
        return torch.nn.functional.one_hot(targets).float()
    if dataset.task.has_classes:
        return targets
    return (targets - targets.mean(dim=0)) / targets.std(dim=0).clamp_min(torch.finfo().tiny)


def _left_out_errors(summaries: Tensor, targets: Tensor, groups: np.ndarray) -> Tensor:
    errors = torch.empty(len(targets))
    for rows, predicted in LeaveOneOut(summaries, targets.__getitem__, groups).batches():
        errors[rows] = (predicted - targets[rows]).square().sum(dim=1)
    return errors
