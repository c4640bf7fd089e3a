"""Pillow's antialiased resize, or the same computation in vector instructions, which is far faster."""

from importlib.util import find_spec

from PIL import Image

from mpcache.specs import Preprocessing

HAS_RESIZER = find_spec("cykooz_resizer") is not None  # it has no wheels for Linux on Arm
FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}  # by Pillow's names
Box = tuple[float, float, float, float]  # left, top, right, bottom


def resize(
    image: Image.Image, size: tuple[int, int], spec: Preprocessing, box: Box | None = None
) -> Image.Image:
    left, top, right, bottom = box or (0, 0, *image.size)
    shrinks = size[0] < right - left and size[1] < bottom - top  # a small image costs little either way
    if not (spec.fast_resize and HAS_RESIZER and shrinks and spec.interpolation in FILTERS):
        return image.resize(size, Image.Resampling[spec.interpolation.upper()], box)
    # The passes take the order that they have in Pillow 13. Each clips, so the other differs at sharp edges.
    if image.height - size[1] > 2 * (image.width - size[0]):
        low = _one_pass(image, (image.width, size[1]), (0, top, image.width, bottom), spec.interpolation)
        return _one_pass(low, size, (left, 0, right, size[1]), spec.interpolation)
    narrow = _one_pass(image, (size[0], image.height), (left, 0, right, image.height), spec.interpolation)
    return _one_pass(narrow, size, (0, top, size[0], bottom), spec.interpolation)


def _one_pass(image: Image.Image, size: tuple[int, int], box: Box, interpolation: str) -> Image.Image:
    from cykooz_resizer import CropBox, FilterType, ResizeAlg, ResizeOptions, Resizer

    left, top, right, bottom = box
    algorithm = ResizeAlg.convolution(FilterType[FILTERS[interpolation]])
    options = ResizeOptions(algorithm, crop_box=CropBox(left, top, right - left, bottom - top))
    resized = Image.new(image.mode, size, None)
    Resizer().resize_pil(image, resized, options)
    return resized
