"""Warnings about images that can be read, but that reach the backbone with too little of their content."""

from statistics import median

from mpcache.data.intensity import UsedRange
from mpcache.data.rgb import BLANK, CUT_SHORT
from mpcache.errors import some_of

LITTLE_KEPT = 0.4  # of an image. The usual crop keeps 57% of a 4:3 photo, and 43% of a 16:9 one.
MANY_IMAGES = 0.25
FLAWS = {
    BLANK: "are blank once their transparency is flattened onto white: {}. Save them on a dark background "
    "or, if all are RGBA, read their alpha with --bands 4.",
    CUT_SHORT: "lack their last bytes, so their lower edge may be grey: {}.",
}


def flaw_warnings(flaws: dict[str, str]) -> list[str]:
    paths = {kind: sorted(path for path, flaw in flaws.items() if flaw == kind) for kind in FLAWS}
    return [
        f"{len(found):,} images {FLAWS[kind].format(some_of(found, 3))}"
        for kind, found in paths.items()
        if found
    ]


def narrow_range_warnings(used: UsedRange | None) -> list[str]:
    if not used or used.narrow_images < used.images / 2:
        return []
    return [
        f"{used.narrow_images} of {used.images} 16-bit or float images use little of their type's range, "
        "so at 8 bits they have little contrast. For such images, extract with a window, such as "
        f"--window {used.low:g},{used.high:g}."
    ]


def crop_warnings(kept_shares: list[float]) -> list[str]:
    little = [share for share in kept_shares if share < LITTLE_KEPT]
    if not little or len(little) < MANY_IMAGES * len(kept_shares):
        return []
    return [
        f"The centre crop discards about {1 - median(little):.0%} of the picture in {len(little):,} of "
        f"{len(kept_shares):,} images. To keep all of it, give --crop-pct 1 with --resize-mode squash or "
        "longest, or a shape like theirs with --img-size HEIGHTxWIDTH."
    ]
