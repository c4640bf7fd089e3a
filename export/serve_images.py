"""Runs a model that mpcache exported: python serve.py model.onnx cuda photo.jpg

It needs NumPy, Pillow, and onnxruntime-gpu or onnxruntime. The device may also be cpu or tensorrt.
"""

import io
import json
import math
import os
import sys
from typing import Any

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, on import

import numpy as np
import onnxruntime
from PIL import Image, ImageCms, ImageOps

PROVIDERS = {
    "cpu": ["CPUExecutionProvider"],
    "cuda": ["CUDAExecutionProvider"],
    "tensorrt": ["TensorrtExecutionProvider", "CUDAExecutionProvider"],
}


def in_srgb(image: Image.Image, profile: bytes) -> Any:
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}[own.profile.xcolor_space]
        is_srgb = ImageCms.getProfileDescription(own).startswith("sRGB")
        if (mode == "CMYK") == (image.mode == "CMYK") and not is_srgb:
            srgb = ImageCms.createProfile("sRGB")
            return ImageCms.profileToProfile(image.convert(mode), own, srgb, outputMode="RGB")
    except (ImageCms.PyCMSError, KeyError, OSError):
        pass  # a damaged profile is ignored
    return image.convert("RGB")


class Classifier:
    def __init__(self, model: str, device: str) -> None:
        if device != "cpu":
            onnxruntime.preload_dlls()  # finds CUDA libraries that pip installed
        self.session = onnxruntime.InferenceSession(model, providers=PROVIDERS[device])
        if self.session.get_providers()[0] != PROVIDERS[device][0]:  # it falls back without an error
            raise RuntimeError(f"{PROVIDERS[device][0]} did not start.")
        metadata = self.session.get_modelmeta().custom_metadata_map
        self.classes = json.loads(metadata["classes"])
        self.rule = json.loads(metadata["preprocessing"])
        self.output = "values" if json.loads(metadata["task"]) == "regression" else "probabilities"

    def decoded(self, file: Any) -> Image.Image:
        """The upright sRGB picture."""
        rule = self.rule
        image: Image.Image = Image.open(file)
        if image.mode[0] in "IF" or rule["bands"] or rule["window"]:
            raise ValueError("This needs the steps under 'Other images' in mpcache's docs/serving.md.")
        if image.width * image.height > rule.get("reduce_jpeg_above", math.inf):
            side = int(np.max(rule["resize"]))
            image.draft(None, (side, side))  # decodes a JPEG at a reduced scale; others ignore it
        profile = image.info.get("icc_profile") if rule.get("colour_profiles") else None
        image = ImageOps.exif_transpose(image)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return in_srgb(image, profile) if profile else image.convert("RGB")

    def pixels(self, file: Any) -> np.ndarray:
        rule = self.rule
        image = self.decoded(file)
        # A size is one number for a square, or else height and width. Pillow puts the width first.
        box, crop = (np.broadcast_to(rule[name], 2)[::-1] for name in ("resize", "crop"))
        size = box
        if rule["resize_mode"] == "shortest":  # the image is scaled until it covers the box
            axis = int(np.argmax(box / image.size))
            size = np.array(image.size) * box[axis] // image.size[axis]
        elif rule["resize_mode"] == "longest":  # or until it fits inside
            axis = int(np.argmin(box / image.size))
            size = np.maximum(1, np.round(np.array(image.size) * box[axis] / image.size[axis])).astype(int)
        image = image.resize(size.tolist(), Image.Resampling[rule["interpolation"].upper()])
        rounded = round if rule["crop_offset"] == "round" else math.floor
        left, top = (-rounded(spare / 2) if spare >= 0 else -spare // 2 for spare in (size - crop).tolist())
        canvas = Image.new("RGB", crop.tolist(), tuple(round(255 * value) for value in rule["mean"]))
        canvas.paste(image, (left, top))
        return np.asarray(canvas)

    def __call__(self, files: list[Any]) -> list[dict[str, float]]:
        batch = np.stack([self.pixels(file) for file in files])
        [answers] = self.session.run([self.output], {"images": batch})
        return [dict(zip(self.classes, row.tolist(), strict=True)) for row in answers]


if __name__ == "__main__":
    model, device, *files = sys.argv[1:]
    print(json.dumps(Classifier(model, device)(files)))
