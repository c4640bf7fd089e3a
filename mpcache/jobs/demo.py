"""All three steps on a small built-in dataset."""

from pathlib import Path

from mpcache.data.digits import write_digits
from mpcache.errors import MpcacheError
from mpcache.files import StrPath, is_vacant
from mpcache.isolation import isolated
from mpcache.jobs.export_onnx import export_onnx
from mpcache.jobs.extract import extract
from mpcache.jobs.probe import probe
from mpcache.progress import log
from mpcache.specs import Json

IMG_SIZE = 56  # 4 by 4 tokens
MARKER = ".mpcache-demo"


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
