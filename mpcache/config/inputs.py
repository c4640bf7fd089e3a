"""The settings that say how images and labels are read, and which backbone turns them into features."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from mpcache.config.setting import Config, setting
from mpcache.errors import MpcacheError
from mpcache.specs import COMPACT, DEFAULT_BACKBONE, TASK_NAMES, Decoding, Json, Size, read_size

CENTRINGS = ("tokens", "scalar")
DECIMAL_MARKS = {".": ".", ",": ",", "point": ".", "comma": ","}
IMAGENET_SUBSETS = ("imagenet-a", "imagenet-r")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
RESTRICTIONS = ("auto", *IMAGENET_SUBSETS, "source", "none")
STORAGE_TYPES = ("float16", "float32", "int8", COMPACT)
RANDOM_WEIGHTS = "none"
LAST = "last"  # as a class depth
# Defaults in words, for the help.
NATIVE = "the backbone's"
BY_NAME = "found by its name"
FRAMING = "the whole frame or the backbone's crop, by a pilot"


def _check_depth(depth: object) -> None:
    if depth != LAST and not (str(depth).isdecimal() and int(str(depth)) > 0):
        raise MpcacheError(f"--class-depth takes a number from 1 on, or {LAST}, not {depth!r}.")


@dataclass(frozen=True, kw_only=True)
class SourceConfig(Config):
    section = "Reading the images and labels"

    names_task: bool = False  # whether the user, a recipe or a cache said what the labels are
    task: str = setting(
        TASK_NAMES[0], "What a table's labels are: one class, several, or numbers.", choices=TASK_NAMES
    )
    root: Path | None = setting(
        None,
        "The folder that a table's paths start from, or where a cache's images are now.",
        usual="the table's folder",
        metavar="FOLDER",
    )
    path_column: str | None = setting(None, "The table's column of image paths.", usual=BY_NAME)
    label_column: str | None = setting(
        None,
        "The table's column of labels. Name several that hold 0 and 1 (multilabel) or numbers (regression).",
        usual=BY_NAME,
        metavar="NAME[,NAME...]",
    )
    split_column: str | None = setting(None, "The table's column of train, val or test. `none` ignores it.")
    group_column: str | None = setting(
        None,
        "The table's column of groups, such as patients, that stay in one split. `none` finds no groups.",
        usual="auto",
    )
    label_separator: str | None = setting(
        None, "The text between the labels in one cell.", usual="; or | or ,", metavar="TEXT"
    )
    decimal_mark: str | None = setting(
        None,
        "The decimal mark of a regression's targets. The other mark may then lie between thousands.",
        choices=DECIMAL_MARKS,
    )
    label_case: str = setting(
        "error", "What to do with labels that differ only in letter case.", choices=("error", "merge", "keep")
    )
    class_depth: int | str | None = setting(
        None,
        "Which level of nested folders names the class, counted from 1 below any split folder.",
        usual="1",
        metavar=f"N|{LAST}",
        read=_check_depth,
    )
    val_fraction: float = setting(
        0.2, "Share of the training images to hold out, if there is no validation split.", is_fraction=True
    )

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        return super().build({**values, "names_task": values.get("task") is not None})


@dataclass(frozen=True, kw_only=True)
class BackboneConfig(Config):
    section = "The backbone"

    backbone: str = setting(
        DEFAULT_BACKBONE, "A timm name, or a Transformers vision model on the Hub or in a folder."
    )
    weights: str | None = setting(
        None,
        "A file of weights to load, or `none` for random weights.",
        usual="the published ones",
        metavar="FILE|none",
    )
    img_size: int | str | None = setting(
        None,
        "The backbone's input in pixels: a square's side, or height and width.",
        usual=NATIVE,
        metavar="N|HxW",
        read=read_size,
    )
    resize_mode: str | None = setting(
        None,
        "Which side of an image is resized to fit. squash resizes both.",
        usual=FRAMING,
        choices=("shortest", "longest", "squash"),
    )
    crop_pct: float | None = setting(
        None, "Share of the resized image that the centre crop keeps.", usual=FRAMING
    )
    backbone_args: Json | None = setting(None, "Arguments for timm's constructor, as a JSON object.")
    mean: tuple[float, ...] | None = setting(
        None,
        "The mean that is subtracted from pixels, on a scale of 0 to 1.",
        usual=NATIVE,
        metavar="R,G,B",
    )
    std: tuple[float, ...] | None = setting(
        None, "The deviation that pixels are then divided by.", usual=NATIVE, metavar="R,G,B"
    )
    bands: tuple[int, ...] | None = setting(
        None, "The one or three bands of a multi-band image to use, counted from 1.", metavar="R,G,B"
    )
    window: tuple[float, ...] | None = setting(
        None,
        "The values that become black and white in 16-bit or float images.",
        usual="from the images' percentiles",
        metavar="LOW,HIGH",
    )
    pool: int = setting(1, "Average each N by N tokens into one, for a smaller cache.", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        Decoding(bands=self.bands, window=self.window)  # it checks both
        if self.crop_pct is not None and not 0.25 <= self.crop_pct <= 1:
            raise MpcacheError(f"--crop-pct is a share of the side, from 0.25 to 1, not {self.crop_pct}.")
        if "img_size" in self.arguments and read_size(self.arguments["img_size"]) != self.size:
            raise MpcacheError("--img-size and img_size in --backbone-args differ. Give only one.")
        if any(values and len(values) != 3 for values in (self.mean, self.std)) or min(self.std or [1]) <= 0:
            raise MpcacheError("--mean and --std take three numbers each, and --std only positive ones.")
        is_mean_scaled = all(0 <= value <= 1 for value in self.mean or ())
        if not (is_mean_scaled and all(value < 10 for value in self.std or ())):
            raise MpcacheError("--mean and --std are for pixels from 0 to 1. Divide them by 255.")

    @property
    def arguments(self) -> Json:
        return self.backbone_args or {}

    @property
    def size(self) -> Size | None:
        given = self.img_size or self.arguments.get("img_size")
        return read_size(given) if given else None


@dataclass(frozen=True, kw_only=True)
class TextConfig(Config):
    section = "Text"

    text_column: str | None = setting(
        None, "The table's column of texts, or two columns for pairs.", usual=BY_NAME, metavar="NAME[,NAME]"
    )
    max_length: int | None = setting(
        None,
        "Truncate each text, or pair, to this many tokens.",
        usual="all that the encoder can read",
        at_least=8,
    )


# A cache is made with these settings, and training on it cannot change them. Its images may move.
FIXED_BY_EXTRACT = [name for name in BackboneConfig.settings() | SourceConfig.settings() if name != "root"]
