"""Reading one image by its key, from a file or from a program's memory. Nothing else opens its file."""

import io
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import xxhash
from PIL import ExifTags, Image

from mpcache.data import containers
from mpcache.data.formats import RAW_SUFFIXES, UnreadableImageError
from mpcache.data.images.decoding import decode
from mpcache.data.images.rgb import Decoded, read_orientation
from mpcache.errors import MpcacheError
from mpcache.specs import Decoding, Json

CIFAR_FILES = ("train.bin", "test.bin")
CIFAR_SIDE = 32
CIFAR_LABEL_BYTES = 2  # coarse and fine; the red, green and blue planes follow
CIFAR_RECORD_BYTES = CIFAR_LABEL_BYTES + 3 * CIFAR_SIDE**2
CHANNELS = (1, 3, 4)  # grey, RGB and RGBA
PNG_MODES = ("LA", "RGBA", "P")  # a TIFF would lose their transparency, or make a fourth band of it
PLAIN_TYPES = ("uint8", "uint16", "int16")
IN_MEMORY = "<in memory>/dataset"  # what messages and stored files call such a source
_one_at_a_time = threading.RLock()  # a user's dataset may not bear threads


@dataclass(eq=False)
class WrongSettingsError(MpcacheError):
    """The image is intact, but needs other settings, such as --bands."""

    place: str
    reason: str

    def __str__(self) -> str:
        return f"{self.place}: {self.reason}"


class SampleReader(ABC):
    """Turns a key, which is an Item's `path`, into pixels. It is pickled for the decoding processes."""

    @abstractmethod
    def read(self, key: str) -> bytes:
        """The encoded image."""

    @abstractmethod
    def stamp(self, key: str) -> int:
        """A number that changes whenever the image does, found without reading the image."""

    @abstractmethod
    def place(self, key: str) -> str:
        """Return the image's location, for messages."""

    def decode(self, key: str, decoding: Decoding, content: bytes = b"") -> Decoded:
        """Read and decode an image. If a `content` hash is given, the file must still match it."""
        with self.reading(key):
            data = self.read(key)
            if content and content_hash(data) != content:
                raise UnreadableImageError("changed since it was listed")
            return decode(data, decoding)

    @contextmanager
    def reading(self, key: str) -> Iterator[None]:
        """Sorts the errors of a block into unreadable images, which can be skipped, and wrong settings."""
        try:
            yield
        except OSError as error:
            raise UnreadableImageError(error.strerror or str(error)) from None
        except UnreadableImageError:
            raise
        except MpcacheError as error:
            raise WrongSettingsError(self.place(key), str(error)) from None


@dataclass(frozen=True)
class FileReader(SampleReader):
    """Reads a path from `root`. It may lead into a container, or to a CIFAR-100 record: train.bin/00042."""

    root: Path

    def read(self, key: str) -> bytes:
        path = self.root / key
        if path.suffix.lower() in RAW_SUFFIXES:
            raise UnreadableImageError("a camera's raw file; develop it to JPEG or TIFF first")
        return _record_as_ppm(path) if _is_record(path) else containers.read_bytes(path)

    def stamp(self, key: str) -> int:
        status = checked_status(self.root / key)
        # Tools restore the modification time, but none can restore the change time.
        facts = (status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
        return xxhash.xxh3_64_intdigest(repr(facts).encode())

    def place(self, key: str) -> str:
        return str(self.root / key)


def content_hash(data: bytes) -> bytes:
    return xxhash.xxh3_128_digest(data)


def checked_status(path: Path) -> os.stat_result:
    return containers.file_status(path.parent if _is_record(path) else path)


def _is_record(path: Path) -> bool:
    return path.name.isdecimal() and path.parent.name in CIFAR_FILES and path.parent.is_file()


def _record_as_ppm(path: Path) -> bytes:
    """Return a CIFAR record as PPM bytes, so that it is hashed and decoded like any other image."""
    offset = int(path.name) * CIFAR_RECORD_BYTES
    record = np.fromfile(path.parent, np.uint8, CIFAR_RECORD_BYTES, offset=offset)
    if len(record) < CIFAR_RECORD_BYTES:
        raise UnreadableImageError("past the end of its file")
    return _as_pnm(record[CIFAR_LABEL_BYTES:].reshape(3, CIFAR_SIDE, CIFAR_SIDE).transpose(1, 2, 0))


def _as_pnm(pixels: np.ndarray) -> bytes:
    """PGM or PPM, which take no time to write and read."""
    height, width, bands = pixels.shape
    return f"P{5 if bands == 1 else 6} {width} {height} 255\n".encode() + pixels.tobytes()


def encoded(image: Any) -> bytes:
    """Take a path, a file's bytes, a PIL image, an array or a tensor."""
    if isinstance(image, Mapping) and image.keys() == {"bytes", "path"}:  # Hugging Face's, before decoding
        image = image["bytes"] or image["path"]
    if isinstance(image, str | os.PathLike):
        return FileReader(Path()).read(os.fspath(image))
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, Image.Image):
        return _from_pillow(image)
    if hasattr(image, "detach"):  # a tensor; NumPy has no bfloat16
        image = (image.float() if image.is_floating_point() else image).detach().cpu()
    if hasattr(image, "__array__"):
        return _from_array(np.asarray(image))
    raise UnreadableImageError(f"a {type(image).__name__}, not a path, bytes, a PIL image or an array")


def _from_pillow(image: Image.Image) -> bytes:
    file = io.BytesIO()
    image.load()  # Pillow turns a TIFF upright as it loads it
    exif = Image.Exif()
    profile = image.info.get("icc_profile")
    orientation = read_orientation(image)
    exif[ExifTags.Base.Orientation] = orientation
    if image.mode in ("L", "RGB") and not (profile or orientation > 1 or image.has_transparency_data):
        return _from_array(np.asarray(image))
    is_png = image.mode in PNG_MODES or image.has_transparency_data
    options = {"format": "PNG", "compress_level": 0} if is_png else {"format": "TIFF", "compression": "raw"}
    image = image.convert("RGB") if image.mode in ("YCbCr", "HSV") else image.copy()
    image.save(file, exif=exif.tobytes(), icc_profile=profile, **options)
    return file.getvalue()


def _from_array(values: np.ndarray) -> bytes:
    import tifffile

    if values.ndim not in (2, 3) or not values.size:
        raise UnreadableImageError(f"an array of shape {values.shape}, not [height, width, channels]")
    if values.dtype.kind == "f" and np.isnan(values).all():
        raise UnreadableImageError("an array that holds only NaN")
    values = np.atleast_3d(values)
    if values.shape[2] not in CHANNELS and len(values) < min(values.shape[1:]):  # as in PyTorch
        values = np.moveaxis(values, 0, 2)
    if values.dtype.kind != "f" and values.dtype.name not in PLAIN_TYPES:
        raise UnreadableImageError(f"an array of {values.dtype}; convert it to uint8")
    file = io.BytesIO()
    bands = values.shape[2]
    if values.dtype == np.uint8 and bands in CHANNELS:
        return _from_pillow(Image.fromarray(values)) if bands == 4 else _as_pnm(values)
    layout: dict[str, Any] = {
        "photometric": "rgb" if bands == 3 else "minisblack",
        "planarconfig": "contig" if bands > 1 else None,
    }
    tifffile.imwrite(file, values[:, :, 0] if bands == 1 else values, metadata=None, **layout)
    return file.getvalue()


@dataclass
class MemoryReader(SampleReader):
    """Reads a DataFrame or an indexable dataset. A key is a row's index, after any split: train/17."""

    parts: dict[str, Any]  # the rows, by the name of their split; the name is empty if there is none
    image_column: str = "image"

    @classmethod
    def of(cls, source: Any) -> Self:
        parts = source if isinstance(source, Mapping) else {"": source}
        return cls({str(name): _indexable(part) for name, part in parts.items()})

    def __reduce__(self) -> tuple[Any, ...]:
        """The rows are never sent to another process. Each rank has its own."""
        return MemoryReader, ({}, self.image_column)

    def row(self, key: str) -> Json:
        part, _, index = key.rpartition("/")
        with _one_at_a_time:
            row = self.parts[part][int(index)]
        if isinstance(row, Mapping):
            return {str(name): value for name, value in row.items()}
        return dict(zip(("image", "label"), row if isinstance(row, tuple | list) else [row], strict=False))

    def keys(self, part: str) -> list[str]:
        return [f"{part}/{index}".removeprefix("/") for index in range(len(self.parts[part]))]

    def read(self, key: str) -> bytes:
        try:
            image = self.row(key)[self.image_column]
        except (LookupError, ValueError):
            raise UnreadableImageError("it was in a program's memory, and is not there now") from None
        return encoded(image)

    def stamp(self, key: str) -> int:
        return xxhash.xxh3_64_intdigest(self.read(key))

    def place(self, key: str) -> str:
        with suppress(LookupError, ValueError):
            image = self.row(key)[self.image_column]
            if isinstance(image, str | os.PathLike):
                return os.fspath(image)
        return f"Image {key}"


def _indexable(part: Any) -> Any:
    if hasattr(part, "iloc"):  # pandas indexes by name, not by position
        return part.to_dict("records") if hasattr(part, "columns") else part.tolist()
    if hasattr(part, "to_dicts"):  # Polars
        return part.to_dicts()
    if isinstance(part, str | bytes) or not (hasattr(part, "__len__") and hasattr(part, "__getitem__")):
        raise MpcacheError(
            "The source must be a path, a DataFrame, or a dataset of (image, label) that has a length and "
            f"can be indexed. It is a {type(part).__name__}."
        )
    return part
