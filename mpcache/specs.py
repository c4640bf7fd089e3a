"""The descriptions of backbones and preprocessing that caches, runs and ONNX files store as JSON."""

import json
import math
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from typing import Any, Literal, Self

from mpcache.errors import MpcacheError

Json = dict[str, Any]
Size = int | tuple[int, int]  # the side of a square, or height and width
Grid = tuple[int, int]  # rows and columns
MAX_SIDE = 4096
DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_TEXT_BACKBONE = "sentence-transformers/all-MiniLM-L6-v2"
TEXT_ARCHITECTURE = "text"
SUPERGLUE_TASKS = ("BoolQ", "CB", "COPA", "MultiRC", "ReCoRD", "RTE", "WiC", "WSC")
TASK_NAMES = ("classification", "multilabel", "regression")
RUN_RECORD = "run.json"
LARGE_JPEG_PIXELS = 1_000_000
# How format version 1 decodes. A file that lacks one of these fields keeps that rule.
FIRST_DECODING: Json = {"reduce_jpeg_above": None, "colour_profiles": False, "fast_resize": False}
CURRENT_DECODING: Json = {
    "reduce_jpeg_above": LARGE_JPEG_PIXELS,
    "colour_profiles": True,
    "fast_resize": True,
}
WHOLE_FRAME: Json = {"resize_mode": "squash", "crop_pct": 1.0}
COMPACT = "compact"


def kept_axes(width: int) -> int:
    """How many principal axes a compact cache keeps of tokens this wide. The format depends on this rule."""
    return max(width // 3, min(width, 64))


def sides(size: Size) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else size


def make_size(height: int, width: int) -> Size:
    """A square is one number, as it is in files of format version 1."""
    return height if height == width else (height, width)


def resized(size: Size, change: Callable[[int], int]) -> Size:
    return make_size(*map(change, sides(size)))


def size_text(size: Size) -> str:
    return str(size) if isinstance(size, int) else "{}x{}".format(*size)


def read_size(value: Any) -> Size:
    """Read a number, a height and a width, or text such as 128x384."""
    numbers = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, str) and re.fullmatch(r"\d{1,9}([xX]\d{1,9})?", value):
        numbers = list(map(int, value.lower().split("x")))
    if len(numbers) not in (1, 2) or not all(isinstance(n, int) and 0 < n <= MAX_SIDE for n in numbers):
        raise MpcacheError(
            "--img-size takes a side such as 224, or a height and a width such as 128x384, from 1 to "
            f"{MAX_SIDE}. It cannot be {value!r}."
        )
    return make_size(numbers[0], numbers[-1])


def find_grid(tokens: int, size: Size) -> Grid | None:
    """Find the grid of this many tokens that some stride makes of the input, or None if there is none."""
    if isinstance(size, int):
        side = math.isqrt(tokens)
        return (side, side) if side * side == tokens else None
    # Networks halve their maps, so powers of two are the likeliest strides.
    strides = sorted(range(1, max(size) + 1), key=lambda stride: stride.bit_count() > 1)
    for stride, rounded in product(strides, (math.floor, math.ceil)):
        grid = (rounded(size[0] / stride), rounded(size[1] / stride))
        if math.prod(grid) == tokens:
            return grid
    return None


def required_grid(tokens: int, size: Size) -> Grid:
    if grid := find_grid(tokens, size):
        return grid
    raise MpcacheError(f"--pool and --blocks need a grid of tokens, and this backbone's {tokens} form none.")


def pooled_grid(grid: Grid, pool: int) -> Grid:
    return math.ceil(grid[0] / pool), math.ceil(grid[1] / pool)


@dataclass(frozen=True, kw_only=True)
class Decoding:
    """How an image of any depth and any number of bands becomes 8-bit RGB."""

    bands: tuple[int, ...] | None = None  # counted from 1
    window: tuple[float, ...] | None = None  # the values that become 0 and 255, in images of over 8 bits
    colour_profiles: bool = False  # whether an image with an embedded profile is converted to sRGB

    def __post_init__(self) -> None:
        if self.bands is not None and (len(self.bands) not in (1, 3) or min(self.bands) < 1):
            raise MpcacheError("--bands takes one or three band numbers, counted from 1, such as 4,3,2.")
        window = self.window
        if window is not None and not (len(window) == 2 and -1e30 <= window[0] < window[1] <= 1e30):
            raise MpcacheError("--window takes a low and a higher value, such as 0,4095.")

    def least_jpeg_side(self, pixels: int) -> int | None:
        """The side down to which a JPEG of this size is reduced as it is decoded, or None for full scale."""
        return None


@dataclass(frozen=True, kw_only=True)
class Preprocessing(Decoding):
    """From an image file to the backbone's input: resize, crop the centre, normalise."""

    resize_mode: Literal["shortest", "longest", "squash"]  # which side becomes `resize`; squash: both
    resize: Size
    crop: Size
    interpolation: str
    # Transformers floors the offset of a centre crop and timm rounds it: a shift of one pixel.
    crop_offset: Literal["floor", "round"]
    mean: tuple[float, ...]
    std: tuple[float, ...]
    reduce_jpeg_above: int | None = None  # in pixels
    fast_resize: bool = False  # whether the resize may round otherwise than Pillow's

    def with_whole_frame(self) -> Self:
        return replace(self, resize_mode="squash", resize=self.crop)

    def chosen_settings(self) -> Json:
        """The settings that give this window and framing again, without a choice from the images."""
        window = {"window": list(self.window)} if self.window else {}
        return window | WHOLE_FRAME if self == self.with_whole_frame() else window

    @property
    def keeps_whole_frame(self) -> bool:
        return self.resize_mode != "shortest" and self.resize == self.crop

    @property
    def decoding(self) -> Json:
        """The rules that change an image's pixels only slightly, if at all."""
        return {name: getattr(self, name) for name in FIRST_DECODING}

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of one image as the backbone takes it."""
        return (*sides(self.crop), 3)

    def least_jpeg_side(self, pixels: int) -> int | None:
        is_large = self.reduce_jpeg_above is not None and pixels > self.reduce_jpeg_above
        return max(sides(self.resize)) if is_large else None

    @property
    def mean_colour(self) -> tuple[int, ...]:
        return tuple(round(255 * value) for value in self.mean)

    @classmethod
    def from_json(cls, fields: Json) -> Self:
        values: Json = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
        spec = cls(**values)
        is_positive = min(*sides(spec.resize), *sides(spec.crop), *spec.std) > 0
        if not (len(spec.mean) == len(spec.std) == 3 and is_positive):
            raise ValueError("its preprocessing needs positive sizes, and three values of mean and std")
        if not isinstance(spec.reduce_jpeg_above, int | None):
            raise ValueError("its reduce_jpeg_above is not a number of pixels")
        return spec


@dataclass(frozen=True, kw_only=True)
class BackboneSpec:
    """Describes a backbone well enough to rebuild it, and to detect that it has changed."""

    name: str  # as the user gave it
    origin: Literal["timm", "transformers", "file", "random"]  # where the weights came from
    revision: str | None  # the Hub commit of a Transformers-format checkpoint
    architecture: str  # a timm name
    arguments: Json  # for its constructor
    weights_hash: str
    preprocessing: Preprocessing
    pool: int = 1

    @property
    def reads_text(self) -> bool:
        return self.architecture == TEXT_ARCHITECTURE

    @property
    def needs_embedding(self) -> bool:
        """Whether the weights must be stored in the cache and the run, since no hub has them."""
        return self.origin in ("file", "random")

    def fingerprint(self) -> Json:
        """Return the fields that affect the features. Where the weights came from is not one of them."""
        fields = {name: v for name, v in to_json(self).items() if name not in ("name", "origin", "revision")}
        # Under these names, a difference reads as "its weights is ..." or "its argument depth is ...".
        return {"weights": fields.pop("weights_hash")[:16], "argument": fields.pop("arguments"), **fields}

    def conflicts_with(self, other: Self) -> list[str]:
        """List the differences that make one's features useless to a head trained on the other's.

        The rules for large JPEGs, colour profiles and rounding in the resize are not among them.
        """
        if self.reads_text != other.reads_text:
            return ["input is text, not images" if self.reads_text else "input is images, not text"]
        alike = replace(other.preprocessing, **self.preprocessing.decoding)
        return differences(self.fingerprint(), replace(other, preprocessing=alike).fingerprint())

    @classmethod
    def from_json(cls, fields: Json) -> "BackboneSpec":
        if fields["architecture"] == TEXT_ARCHITECTURE:
            stored = fields["preprocessing"] | {"columns": tuple(fields["preprocessing"]["columns"])}
            return TextSpec(**{**fields, "preprocessing": Tokenising(**stored)})
        return cls(**{**fields, "preprocessing": Preprocessing.from_json(fields["preprocessing"])})


@dataclass(frozen=True, kw_only=True)
class Tokenising:
    """What Preprocessing is for an image. The tokenizer itself is large, and is stored apart."""

    max_length: int  # in tokens, for both texts of a pair together
    columns: tuple[str, ...]  # the one or two that training read

    @property
    def decoding(self) -> Json:
        """The settings that leave the features as they are."""
        return {"columns": self.columns}

    @property
    def shape(self) -> tuple[int, int]:
        """The shape of one text's token ids and mask, at the full length."""
        return 2, self.max_length


@dataclass(frozen=True, kw_only=True)
class TextSpec(BackboneSpec):
    """Describes a text encoder. Code that needs the Preprocessing of images is never given one."""

    preprocessing: Tokenising  # type: ignore[assignment]


@dataclass(frozen=True, kw_only=True)
class FeatureShape:
    summary_width: int
    tokens: int
    token_width: int
    parts: Sequence[Sequence[int]] = ()  # the summary width and the token width of each block that is joined

    @property
    def widths(self) -> Sequence[Sequence[int]]:
        return self.parts or [(self.summary_width, self.token_width)]

    def of_parts(self, numbers: Sequence[int]) -> "FeatureShape":
        return self._with_widths(self.widths[number] for number in numbers)

    def projected(self) -> "FeatureShape":
        """The shape once each block's tokens are on their principal axes."""
        return self._with_widths((summary, kept_axes(token)) for summary, token in self.widths)

    def _with_widths(self, widths: Iterable[Sequence[int]]) -> "FeatureShape":
        return self.joined(
            [FeatureShape(summary_width=s, tokens=self.tokens, token_width=t) for s, t in widths]
        )

    @classmethod
    def joined(cls, shapes: Sequence["FeatureShape"]) -> "FeatureShape":
        """Channels follow each other, on the coarsest grid."""
        parts = [list(widths) for shape in shapes for widths in shape.widths]
        summary_width, token_width = map(sum, zip(*parts, strict=True))
        tokens = min(shape.tokens for shape in shapes)
        return cls(
            summary_width=summary_width,
            tokens=tokens,
            token_width=token_width,
            parts=parts if len(parts) > 1 else (),
        )


@dataclass(frozen=True, kw_only=True)
class BlockShape:
    """The output of one block: `prefix` class and register tokens, and then the patch tokens."""

    number: int  # counted from 1
    prefix: int
    tokens: int
    width: int

    @property
    def feature_shape(self) -> FeatureShape:
        """Before any pooling."""
        summary_width = self.width * (2 if self.prefix else 1)
        return FeatureShape(summary_width=summary_width, tokens=self.tokens, token_width=self.width)


def differences(recorded: Json, wanted: Json) -> list[str]:
    """One phrase for each setting that differs, looking inside nested settings."""
    found = []
    for name in {**recorded, **wanted}:
        old = recorded.get(name)
        new = wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict):
            found += [f"{name} {phrase}" for phrase in differences(old, new)]
        elif old != new:
            found.append(f"{name} is {old}, not {new}")
    return found


def to_json(spec: Any) -> Json:
    """A dataclass as JSON would give it back: tuples become lists."""
    return json.loads(json.dumps(asdict(spec, dict_factory=_stored_fields)))


def _stored_fields(fields: list[tuple[str, Any]]) -> Json:
    """Leave out the unset fields that format version 1 lacks, so that its files stay as they were."""
    return {name: value for name, value in fields if name not in (*FIRST_DECODING, "parts") or value}


def check_classes(classes: object, outputs: int | None) -> None:
    """Raise ValueError unless a stored class list suits a model with this many outputs."""
    if not (isinstance(classes, list) and all(isinstance(name, str) for name in classes)):
        raise ValueError("its classes are not a list of names")
    if outputs is not None and len(classes) != outputs:
        raise ValueError(f"it lists {len(classes):,} classes, but the model has {outputs:,} outputs")
    if len(set(classes)) < len(classes):
        raise ValueError("it lists a class twice")


def require_blocks(numbers: Iterable[int], depth: int, backbone: str) -> None:
    for number in numbers:
        if not 1 <= number <= depth:
            raise MpcacheError(f"{backbone} has the blocks 1 to {depth}, and no block {number}.")


def require_readable_version(what: object, found: int, newest: int) -> None:
    if not isinstance(found, int):
        raise MpcacheError(f"{what} is damaged: its format version is {found!r}.")
    if found > newest:
        raise MpcacheError(
            f"{what} has format version {found}, from a newer mpcache; this one reads up to {newest}. "
            "Upgrade mpcache."
        )
