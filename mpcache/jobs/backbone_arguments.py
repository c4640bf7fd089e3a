"""The arguments that choose a backbone, which `extract` and a live `probe` share."""

from typing import TYPE_CHECKING

from mpcache.jobs.arguments import SOURCE_ARGUMENTS, Arguments
from mpcache.specs import DEFAULT_BACKBONE, PixelRule

if TYPE_CHECKING:
    from mpcache.backbones.loading import BackboneChoice

BACKBONE_ARGUMENTS = (
    "backbone",
    "weights",
    "img_size",
    "resize_mode",
    "crop_pct",
    "backbone_args",
    "mean",
    "std",
    "bands",
    "window",
    "pool",
)
FIXED_BY_EXTRACT = (*BACKBONE_ARGUMENTS, *SOURCE_ARGUMENTS, "val_fraction")


def backbone_choice(arguments: Arguments) -> "BackboneChoice":
    from mpcache.backbones.loading import BackboneChoice  # training from a cache needs no timm

    bands = arguments.get("bands")
    return BackboneChoice(
        name=arguments.get("backbone", DEFAULT_BACKBONE),
        arguments=arguments.get("backbone_args", {}),
        mean=arguments.numbers("mean"),
        std=arguments.numbers("std"),
        pixel_rule=PixelRule(
            bands=None if bands is None else tuple(bands), window=arguments.numbers("window")
        ),
        **arguments.among(("weights", "img_size", "resize_mode", "crop_pct", "pool")),
    )
