"""All three steps on a small built-in dataset."""

from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

from mpcache.api.export_onnx import export_onnx
from mpcache.api.extract import extract
from mpcache.api.probe import probe
from mpcache.errors import MpcacheError
from mpcache.runtime.files import StrPath, is_vacant
from mpcache.runtime.isolation import isolated
from mpcache.runtime.progress import log
from mpcache.specs import Json

INK_LEVELS = 16
TEST_EVERY = 5
IMG_SIZE = 56  # 4 by 4 tokens
MARKER = ".mpcache-demo"


def write_digits(root: Path) -> None:
    """scikit-learn's handwritten digits (E. Alpaydin and C. Kaynak, UCI) as class folders, for the demo."""
    digits = load_digits()
    for index, (ink, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = root / ("test" if index % TEST_EVERY == 0 else "train") / str(label)
        folder.mkdir(parents=True, exist_ok=True)
        pixels = (255 - ink * 255 / INK_LEVELS).round().astype(np.uint8)
        path = folder / f"{index:04}.png"
        if not path.exists():
            # A margin, so that the backbone's centre crop does not cut into the digit.
            Image.fromarray(np.pad(pixels, 1, constant_values=255)).save(path)


@isolated
def demo(output: StrPath = "mpcache-demo", *, device: str = "auto", force: bool = False) -> Json:
    """Extract, probe and export on scikit-learn's digits. Running it again redoes its own results."""
    folder = Path(output)
    if not (force or is_vacant(folder) or (folder / MARKER).exists()):
        raise MpcacheError(f"{folder} exists. Choose another output with -o, or write into it with --force.")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / MARKER).touch()
    images, cache, run, model = (folder / name for name in ("digits", "digits.zarr", "run", "model.onnx"))
    write_digits(images)
    log.info("[1/3] mpcache extract %s -o %s --img-size %d", images, cache, IMG_SIZE)
    extracted = extract(images, cache, img_size=IMG_SIZE, device=device, force=force)
    log.info("[2/3] mpcache probe %s -o %s", cache, run)
    probed = probe(cache, run, device=device, force=True)
    log.info("[3/3] mpcache export-onnx %s -o %s", run, model)
    exported = export_onnx(run, model, device="cpu" if device == "mps" else device, force=True)
    return {"source": str(images), "extract": extracted, "probe": probed, "export_onnx": exported}
