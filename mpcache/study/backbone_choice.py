"""Choosing a backbone and its size for `fit`: a pilot among those that the time and the latency afford."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.blocks import find_blocks
from mpcache.backbones.loading import load_backbone
from mpcache.errors import MpcacheError
from mpcache.extraction.defaults import (
    CLEAR_LEAD,
    Entrant,
    apply_settings,
    choose_settings,
    pilot_sample,
    run_pilot,
)
from mpcache.extraction.extractor import Extraction
from mpcache.heads.layers import require_covariance
from mpcache.runtime.devices import resolve_precision
from mpcache.runtime.progress import log
from mpcache.specs import DEFAULT_BACKBONE, Size, sides, size_text
from mpcache.study.planning import FRACTION_FOR_EXTRACTION, middle_blocks
from mpcache.tuning.tuned import supported_tunings

SIZES = (224, 168, 112)
EXTRACTION_FRACTION = 0.4  # of the time limit
PILOT_FRACTION = 0.12
# Without a limit, a rival may take this long, or as long as the default.
EXTRACTION_SECONDS = 400
PILOT_SECONDS = 60
PILOT_IMAGES = (120, 400)  # the fewest and the most
SHALLOWEST = 1 / 3  # of a pass, with the late blocks dropped
# The pilot sees frozen features. On validation, tuning made up for ConvNeXt's lead of a tenth in their error.
WITHOUT_LORA = 1.1


class Listed(NamedTuple):
    name: str
    megabytes: int
    cost: float  # its time for an image on a CPU, over the default's
    is_last_resort: bool = False  # it has no middle blocks, and is tried only where others are too slow


# All are under the Apache licence 2.0. The first is the default.
SHORTLIST = (
    Listed(DEFAULT_BACKBONE, 88, 1.0),
    Listed("convnext_tiny.fb_in22k", 178, 0.8),
    Listed("facebook/dinov2-base", 346, 3.6),
    Listed("mobilenetv3_large_100.ra_in1k", 22, 0.15, is_last_resort=True),
)


class Option(NamedTuple):
    listed: Listed
    size: Size
    seconds: float  # for an image

    def __str__(self) -> str:
        return f"{self.listed.name} at {size_text(self.size)}"


def is_left_to_fit(extraction: Extraction) -> bool:
    named = extraction.config.requested.keys() & {
        "backbone",
        "weights",
        "backbone_args",
        "blocks",
        "mean",
        "std",
    }
    return extraction.chooses_defaults and not named


def affordable_options(
    size: Size, is_size_given: bool, seconds: float, images: int, limit: float, most_ms: float
) -> list[Option]:
    """Each backbone at its largest affordable size. The default takes `seconds` for one image of `size`."""
    budget = max(EXTRACTION_SECONDS, seconds * images) if math.isinf(limit) else EXTRACTION_FRACTION * limit
    sizes = (size,) if is_size_given else SIZES
    options = []
    for listed in SHORTLIST:
        for tried in sizes:
            cost = seconds * listed.cost * math.prod(sides(tried)) / math.prod(sides(size))
            is_smallest = tried == sizes[-1]
            has_more_time = listed is SHORTLIST[0] and is_smallest and not math.isinf(limit)
            allowed = FRACTION_FOR_EXTRACTION * limit if has_more_time else budget
            least_ms = 1000 * cost * (1 if listed.is_last_resort else SHALLOWEST)
            is_quickest = listed.is_last_resort and is_smallest  # only its file can tell if it is too slow
            if cost * images <= allowed and (least_ms <= most_ms or is_quickest):
                options.append(Option(listed, tried, cost))
                break
    has_room = any(option.size == size and 1000 * option.seconds <= most_ms for option in options[:-1])
    return [option for option in options if not (option.listed.is_last_resort and has_room)]


def choose_backbone(
    extraction: Extraction, seconds: float, limit: float, most_ms: float, earlier: str | None = None
) -> str | None:
    """Give the extraction the best backbone and its framing, and return its name and size.

    The default takes `seconds` for an image. An `earlier` choice stands, since timings vary.
    """
    config = extraction.config
    dataset = extraction.readable
    size = extraction.backbone.spec.preprocessing.crop
    images = len(dataset.items) * (1 + config.cache.views)
    options = affordable_options(size, "img_size" in config.requested, seconds, images, limit, most_ms)
    every = [Option(listed, side, seconds) for listed in SHORTLIST for side in {size, *SIZES}]
    options = [option for option in every if str(option) == earlier] or options
    budget = PILOT_SECONDS if math.isinf(limit) else PILOT_FRACTION * limit
    while len(options) > 1 and PILOT_IMAGES[0] * sum(option.seconds for option in options) > budget:
        options.remove(max(options[1:], key=lambda option: option.seconds))
    if not options:  # the default is then refused, or fits after all
        return None
    count = min(PILOT_IMAGES[1], int(budget / sum(option.seconds for option in options)))
    sample = pilot_sample(dataset, count) if len(options) > 1 else []
    backbones = dict(_loaded(options if len(sample) >= PILOT_IMAGES[0] // 4 else options[:1], extraction))
    if not backbones:
        return None
    chosen, *rivals = backbones
    device = extraction.hardware.device
    settings = choose_settings(dataset, backbones[chosen], config.requested, device)
    for backbone in backbones.values():
        apply_settings(backbone, settings)
    reason = "as before" if earlier else "the one that the limits afford"
    if rivals:
        precision = resolve_precision(config.cache.precision, device)
        entrants = [_entrant(option, backbone, most_ms) for option, backbone in backbones.items()]
        leads = run_pilot(dataset, sample, entrants, device, precision)
        chosen = list(backbones)[int(np.argmax([CLEAR_LEAD, *leads]))]
        others = ", ".join(str(option) for option in backbones if option != chosen)
        reason = f"by a pilot on {len(sample)} images against {others}"
    log.info("Backbone: %s, %s. --backbone names one.", chosen, reason)
    extraction.backbone = backbones[chosen]
    extraction.chooses_defaults = False
    return str(chosen)


def _loaded(options: list[Option], extraction: Extraction) -> Iterator[tuple[Option, Backbone]]:
    default = extraction.backbone
    others = [option.listed for option in options if option.listed.name != DEFAULT_BACKBONE]
    if others:
        names = ", ".join(f"{listed.name} ({listed.megabytes} MB)" for listed in others)
        log.info("These backbones are downloaded, unless they are here already: %s.", names)
    for option in options:
        name = option.listed.name
        if (name, option.size) == (DEFAULT_BACKBONE, default.spec.preprocessing.crop):
            yield option, default
            continue
        try:
            backbone = load_backbone(
                replace(extraction.config.backbone, backbone=name, img_size=size_text(option.size))
            )
            require_covariance(backbone.measure())
            yield option, backbone
        except MpcacheError as error:
            log.warning("%s is left out of the pilot. %s", name, error)


def _entrant(option: Option, backbone: Backbone, most_ms: float) -> Entrant:
    """A backbone is judged by the best of the blocks that `fit` would cache, as far as the latency allows."""
    blocks = find_blocks(backbone.model, option.size)
    numbers = [] if blocks is None else [*middle_blocks(len(blocks)), len(blocks)]
    quick = [number for number in numbers if 1000 * option.seconds * number / numbers[-1] <= most_ms]
    handicap = 1 if "lora" in supported_tunings(backbone) else WITHOUT_LORA
    preprocessing = backbone.spec.preprocessing
    return Entrant(backbone, preprocessing, quick or numbers[:1], with_moments=True, handicap=handicap)
