"""Opening a run or an ONNX file. Only a run imports torch."""

from pathlib import Path

from mpcache.data.formats import has_image_suffix
from mpcache.errors import MpcacheError
from mpcache.inference.classifiers import Classifier


def open_classifier(path: Path, device: str, precision: str) -> Classifier:
    if has_image_suffix(path.name):
        raise MpcacheError(f"{path} is an image. Give the run or the ONNX file first, and then the images.")
    if path.suffix.lower() == ".onnx" or path.is_file():
        from mpcache.inference.onnx_classifier import OnnxClassifier

        return OnnxClassifier(path, device, precision)
    from mpcache.inference.run_classifier import RunClassifier
    from mpcache.runs.run import Run

    return RunClassifier(Run.load(path), device, precision)
