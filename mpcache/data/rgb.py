"""Turning decoded pixels into the upright 8-bit sRGB picture that a viewer shows."""

import io
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps

from mpcache.data.formats import UnreadableImageError
from mpcache.data.intensity import UsedRange, strips, to_eight_bits, used_range
from mpcache.errors import MpcacheError
from mpcache.specs import PixelRule

NEARLY_WHITE = 240
PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


class Decoded(NamedTuple):
    image: Image.Image
    used_range: UsedRange | None = None  # for an image of over 8 bits
    is_cut_short: bool = False


def from_image(image: Image.Image, rule: PixelRule) -> Decoded:
    image.load()  # Pillow turns a TIFF upright as it loads it
    orientation, profile = orientation_of(image), image.info.get("icc_profile")
    if rule.bands:  # the fourth band may be infrared
        values = np.asarray(image if image.mode == "RGBA" else _on_white(image))
        return from_values(values, False, orientation, rule)
    flat = _in_srgb(image if image.mode == "CMYK" else _on_white(image), profile, rule)
    if image.has_transparency_data and _darkest(flat) >= NEARLY_WHITE and _has_clear_pixels(image):
        raise _blank()
    return Decoded(_upright(flat, orientation))


def from_values(
    values: np.ndarray, has_alpha: bool, orientation: int, rule: PixelRule, profile: bytes | None = None
) -> Decoded:
    """Convert an array [height, width, bands] to upright 8-bit RGB. Alpha, if any, is the last band."""
    if rule.bands:
        require_bands(values.shape[2], rule)
        colour, has_alpha = values[:, :, [band - 1 for band in rule.bands]], False
    else:
        colour = values[:, :, :-1] if has_alpha else values
    used = used_range(colour, has_window=bool(rule.window))
    height, width = values.shape[:2]
    image = Image.new("RGB", (width, height))
    for rows in strips(height, width):
        pixels = to_eight_bits(colour[rows], rule.window)
        strip = Image.fromarray(pixels[:, :, 0] if pixels.shape[2] == 1 else pixels).convert("RGB")
        if has_alpha:
            strip.putalpha(Image.fromarray(to_eight_bits(values[rows, :, -1], None)))
        image.paste(_on_white(strip), (0, rows.start))
    image = _in_srgb(image, None if rule.bands or rule.window else profile, rule)
    if has_alpha and _darkest(image) >= NEARLY_WHITE and not values[:, :, -1].all():
        raise _blank()
    return Decoded(_upright(image, orientation), used)


def _blank() -> UnreadableImageError:
    return UnreadableImageError(
        "blank, since it is transparent with nothing but white on it. Save it on a dark "
        "background or, if all "
        "images are RGBA, read their alpha with --bands 4"
    )


def orientation_of(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers show an image whose EXIF data is broken, however it is broken
        return 1


def require_bands(count: int, rule: PixelRule) -> None:
    if rule.bands is None:
        raise MpcacheError(
            f"it has {count} bands or pages. Choose one or three when extracting, such as --bands 1,2,3."
        )
    if max(rule.bands) > count:
        raise MpcacheError(f"--bands asks for band {max(rule.bands)}, but it has only {count}.")


def _upright(image: Image.Image, orientation: int) -> Image.Image:
    if orientation == 1:
        return image
    bare = image._new(image.im)  # the same pixels, without the file's other tags, which Pillow would rewrite
    bare.info.clear()
    bare.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(bare, in_place=True)
    return bare


def _on_white(image: Image.Image) -> Image.Image:
    """Flatten onto white. Dropping alpha would turn a black drawing on a clear background all black."""
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
    flat = Image.new("RGB", image.size)
    for rows in strips(image.height, image.width):
        strip = image.crop((0, rows.start, image.width, rows.stop)).convert("RGBA")
        flat.paste(Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip), (0, rows.start))
    return flat


def _has_clear_pixels(image: Image.Image) -> bool:
    return _darkest((image if "A" in image.getbands() else image.convert("RGBA")).getchannel("A")) < 255


def _darkest(image: Image.Image) -> int:
    return int(np.min(image.getextrema()))


def _in_srgb(image: Image.Image, profile: bytes | None, rule: PixelRule) -> Image.Image:
    """Convert an RGB or CMYK image by its profile. One that is damaged or does not suit it is ignored."""
    found = _transform(profile) if rule.colour_profiles and isinstance(profile, bytes) else None
    if found and (found[0] == "CMYK") == (image.mode == "CMYK"):
        return found[1].apply(image.convert(found[0]))
    return image if image.mode == "RGB" else image.convert("RGB")


@lru_cache(maxsize=16)
def _transform(profile: bytes) -> tuple[str, ImageCms.ImageCmsTransform] | None:
    """Return the mode that the profile describes, and its conversion."""
    try:
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[own.profile.xcolor_space]
        if (own.profile.profile_description or "").startswith("sRGB"):
            return None
        return mode, ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (ImageCms.PyCMSError, KeyError, OSError, ValueError):
        return None
