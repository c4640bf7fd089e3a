"""ImageNet-C: corruption/severity/class folders, perhaps below a folder for each kind of corruption.

All its images are for testing. An image's group is its corruption and severity, such as `fog/3`.
"""

from pathlib import Path

from mpcache.data.dataset import Dataset, Item, Skipped
from mpcache.data.listing import find_images
from mpcache.errors import MpcacheError

# The 15 corruptions of the mCE, each with AlexNet's error (Hendrycks and Dietterich, ICLR 2019).
ALEXNET_ERRORS = {
    "gaussian_noise": 0.886428,
    "shot_noise": 0.894468,
    "impulse_noise": 0.922640,
    "defocus_blur": 0.819880,
    "glass_blur": 0.826268,
    "motion_blur": 0.785948,
    "zoom_blur": 0.798360,
    "snow": 0.866816,
    "frost": 0.826572,
    "fog": 0.819324,
    "brightness": 0.564592,
    "contrast": 0.853204,
    "elastic_transform": 0.646056,
    "pixelate": 0.717840,
    "jpeg_compression": 0.606500,
}
CORRUPTIONS = (*ALEXNET_ERRORS, "speckle_noise", "gaussian_blur", "spatter", "saturate")
SEVERITIES = ("1", "2", "3", "4", "5")
GROUPS = frozenset(f"{corruption}/{severity}" for corruption in CORRUPTIONS for severity in SEVERITIES)


def read(root: Path) -> Dataset | None:
    places = [root, *(path for path in root.iterdir() if path.is_dir())]
    candidates = [root] * (root.name in CORRUPTIONS) + [
        place / name for place in places for name in CORRUPTIONS
    ]
    folders = [folder for folder in candidates if _has_severities(folder)]
    if not folders or any(place.name.lower() == "train" for place in places[1:]):  # snow may be a class
        return None
    if len({folder.name for folder in folders}) < len(folders):
        raise MpcacheError(f"{root} holds a corruption in two places. Give one copy of ImageNet-C.")
    dataset = Dataset(root, [])
    starts = {
        folder.name: "".join(f"{part}/" for part in folder.relative_to(root).parts) for folder in folders
    }
    for path in find_images(root):
        corruption = next((name for name, start in starts.items() if path.startswith(start)), "")
        severity, *below = path.removeprefix(starts.get(corruption, "")).split("/")
        if corruption and severity in SEVERITIES and len(below) > 1:
            dataset.items.append(Item(path, below[0], "test", f"{corruption}/{severity}"))
        else:
            dataset.skipped.append(Skipped(path, "not in a corruption/severity/class folder"))
    return dataset


def _has_severities(folder: Path) -> bool:
    return any(inner.is_dir() for severity in SEVERITIES for inner in (folder / severity).glob("[!.]*"))
