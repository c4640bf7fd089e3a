"""Published datasets, as downloaded. Each reader gives None for a folder that is not its own."""

from pathlib import Path

from mpcache.data.dataset import Dataset
from mpcache.data.published import birds, cifar, imagenet_c, matlab, vpt_json, vtab
from mpcache.errors import MpcacheError

# VPT's files come first: they are added to a download in order to replace its splits.
READERS = {
    "VPT's JSON splits": vpt_json.read,
    "a VTAB-1k task": vtab.read,
    "CUB-200 or NABirds": birds.read,
    "Flowers-102": matlab.read_flowers,
    "Stanford Dogs": matlab.read_dogs,
    "Stanford Cars": matlab.read_cars,
    "CIFAR-100": cifar.read,
    "ImageNet-C": imagenet_c.read,
}


def read_published(root: Path) -> Dataset | None:
    for name, read in READERS.items():
        if dataset := read(root):
            if not dataset.items:
                raise MpcacheError(f"{root} looks like {name}, but lists no image.")
            dataset.layout = name
            return dataset
    return None
