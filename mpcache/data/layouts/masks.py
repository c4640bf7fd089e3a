"""Segmentation masks that lie among the photos."""

import math
import posixpath
import re
from collections import defaultdict

import numpy as np
from PIL import Image

from mpcache.data.images.samples import FileReader
from mpcache.data.listing import Listing
from mpcache.errors import MpcacheError
from mpcache.specs import Decoding

MASK_WORD = r"(?:masks?|seg(?:ment(?:ations?|ed)|masks?|s)?|gt|ground[_ -]?truths?|trimaps?|mattes?)"
LABEL_WORD = r"(?:labels?|annotations?)"  # a class may end in one, as shipping_label does
ANY_WORD = rf"(?:{MASK_WORD}|{LABEL_WORD})"
IN_NAME = re.compile(rf"^{ANY_WORD}[_. -]?|[_. -]?{ANY_WORD}(?:[_-]?\d+| \(\d+\))?$", re.IGNORECASE)
IN_FOLDER = re.compile(
    rf"(?:(?:^|[/_ -]){MASK_WORD}(?:class|object)?|(?:^|/|(?:train|val|test)[_ -]){LABEL_WORD})(?:/|$)",
    re.IGNORECASE,
)
OF_A_PHOTO = re.compile(
    r"^(?:image|img|photo)[_. -]?|[_. -](?:image|img|photo|jpe?g|png|tiff?)$", re.IGNORECASE
)
JPEG = re.compile(r"\.jpe?g$", re.IGNORECASE)
LOOKED_AT = 8  # of the files of a folder that are named in one way
SIDE = 64
LEVELS = 32
COLOURS = 8
FLAT_FRACTION = 0.95


def find_masks(listing: Listing) -> set[str]:
    """A mask is named after a photo, and has a few flat colours. Either alone may be true of a photo too."""
    photos = [path for path in listing.images if not IN_FOLDER.search(posixpath.dirname(path))]
    by_stem = {OF_A_PHOTO.sub("", _stem(path)): path for path in photos}
    jpegs = {name: path for path in filter(JPEG.search, photos) for name in (path, JPEG.sub("", path))}
    namesakes: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for path in listing.images:
        folder = posixpath.dirname(path)
        stem = _stem(path)
        is_named = bool(IN_NAME.search(stem))
        if is_named or IN_FOLDER.search(folder):
            photo = by_stem.get(OF_A_PHOTO.sub("", IN_NAME.sub("", stem)))
        else:
            photo = jpegs.get(posixpath.splitext(path)[0])
        if photo and photo != path:
            namesakes[folder, is_named][path] = photo
    reader = FileReader(listing.root)
    masks: set[str] = set()
    for (_, is_named), pairs in namesakes.items():
        sample = list(pairs)[:: math.ceil(len(pairs) / LOOKED_AT)]
        # Drawings are flat too, so only its own name can tell a mask from a drawing of the same name.
        votes = [
            _is_flat(reader, path) and (is_named or not _is_flat(reader, pairs[path])) for path in sample
        ]
        if 2 * sum(votes) > len(votes):
            masks.update(pairs)
    return masks


def _stem(path: str) -> str:
    return posixpath.splitext(posixpath.basename(path))[0]


def _is_flat(reader: FileReader, path: str) -> bool:
    try:
        image = reader.decode(path, Decoding()).image
    except MpcacheError:  # it is reported with the other unreadable files
        return False
    pixels = np.asarray(image.resize((SIDE, SIDE), Image.Resampling.NEAREST)).reshape(-1, 3).astype(int)
    _, counts = np.unique(pixels * LEVELS // (pixels.max() + 1), axis=0, return_counts=True)
    return bool(np.sort(counts)[-COLOURS:].sum() >= FLAT_FRACTION * len(pixels))
