"""The catalog that a cache should have for a dataset: which rows stay, and which are appended."""

import json
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import repeat
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote, unquote

import numpy as np
import xxhash

from mpcache.cache.codec import Basis
from mpcache.cache.layout import LAST, Layout, basis_columns
from mpcache.data.dataset import OUTDATED, Dataset, Item, Skipped
from mpcache.data.groups import with_guessed_groups
from mpcache.data.images.samples import IN_MEMORY, MemoryReader
from mpcache.data.splits import HoldOut, assign_splits
from mpcache.data.tables.columns import NO_COLUMN
from mpcache.errors import MpcacheError
from mpcache.runtime.version import __version__
from mpcache.specs import Json, to_json
from mpcache.tasks import TASKS

FORMAT_VERSION = 3
ESCAPED = "percent-encoded:"
CONTENT_BYTES = 16
RowKey = tuple[bytes, int]  # an image's content hash, and a view of it
Tables = dict[str, np.ndarray | list[str]]


class DamagedCatalogError(MpcacheError):
    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(
            f"The image table of {path} cannot be read ({cause}), which affects every image. If this is a "
            "cache, it is truncated or damaged: restore it from a copy, or remove it and extract again."
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return MpcacheError, self.args  # for the other ranks


@dataclass(frozen=True, kw_only=True)
class Views:
    count: int = 0  # augmented views of each training image, beside the plain one
    seed: int = 0
    flip: bool = False

    def of(self, item: Item) -> range:
        return range(1 + (self.count if item.split == "train" else 0))


@dataclass(frozen=True, kw_only=True)
class Catalog:
    layout: Layout
    dataset: Dataset
    hold_out: HoldOut
    views: Views
    row_keys: list[RowKey]
    stored_images: int = 0  # of the user's, which an earlier release has put into it
    weights_checksum: str | None  # of the embedded backbone
    bases: dict[int, Basis] = field(default_factory=dict)  # of a compact cache, by block
    source: Json = field(default_factory=dict)  # the source's path, and the options that it was read with

    @cached_property
    def row_by_key(self) -> dict[RowKey, int]:
        return {key: row for row, key in enumerate(self.row_keys)}

    @property
    def has_views(self) -> bool:
        return any(view for _, view in self.row_keys)

    def rows(self, items: list[Item], view: int = 0) -> np.ndarray:
        """Return each image's row for `view`. Those that are or were held out give their plain row."""
        with_views = {item.content for item in self.dataset.split("train")} if view else set()
        views = (view if item.split == "train" and item.content in with_views else 0 for item in items)
        keys = zip((item.content for item in items), views, strict=True)
        return np.array([self.row_by_key[key] for key in keys], np.int64)

    def used_rows(self) -> np.ndarray:
        """A mask of the rows that some image needs."""
        rows = [
            self.row_by_key[item.content, v] for item in self.dataset.everything for v in self.views.of(item)
        ]
        used = np.zeros(len(self.row_keys), bool)
        used[rows] = True
        return used

    def items_in(self, rows: np.ndarray) -> list[Item]:
        """The images that need any of these rows."""
        keys = {self.row_keys[row] for row in rows}
        items = self.dataset.everything
        return [item for item in items if any((item.content, view) in keys for view in self.views.of(item))]

    def bases_for(self, blocks: Sequence[int]) -> list[Basis]:
        """Those of the blocks that a head reads, or of the last if it names none."""
        keys = [LAST if block == self.layout.depth else block for block in blocks] or [LAST]
        return [self.bases[key] for key in keys if key in self.bases]

    def encode(self) -> tuple[Json, Tables]:
        items = self.dataset.everything
        skipped = self.dataset.skipped
        header = {
            "format_version": FORMAT_VERSION,
            "task": self.dataset.task.name,
            **({"quantities": self.dataset.quantities} if self.dataset.quantities else {}),
            **({"source": self.source} if self.source else {}),
            **({"false_guesses": self.dataset.false_guesses} if self.dataset.false_guesses else {}),
            "layout": self.layout.as_json(),
            "root": _escape(str(self.dataset.root)),
            "carving": to_json(self.hold_out),
            "views": to_json(self.views),
            "weights_checksum": self.weights_checksum,
        }
        contents = b"".join(content for content, _ in self.row_keys)
        columns: Tables = {
            "images/path": [_escape(item.path) for item in items],
            "images/label": [_escape(item.label) for item in items],
            "images/split": [item.split for item in items],
            "images/group": [_escape(item.group) for item in items],
            "images/row": self.rows(items),
            "images/carved": np.array([item.auto_split for item in items], np.uint8),
            "images/stamp": np.array([item.stamp for item in items], np.uint64),
            "images/lookalike": np.array([item.lookalike for item in items], np.int64),
            "images/batch": np.array([item.batch for item in items], np.uint32),
            "images/chosen": np.array([item.is_chosen for item in items], np.uint8),
            "images/samples": np.zeros((0, *self.layout.backbone.preprocessing.shape), np.uint8),
            "rows/content": np.frombuffer(contents, np.uint8).reshape(-1, CONTENT_BYTES),
            "rows/view": np.array([view for _, view in self.row_keys], np.uint16),
            "skipped/path": [_escape(skip.path) for skip in skipped],
            "skipped/reason": [_escape(skip.reason) for skip in skipped],
        }
        for block, basis in self.bases.items():
            columns.update(zip(basis_columns(block), basis, strict=True))
        return header | {"checksum": _checksum(header, columns), "mpcache_version": __version__}, columns

    @classmethod
    def decode(cls, path: Path, header: Json, columns: Tables) -> Self:
        if header.get("checksum") != _checksum(header, columns):
            raise DamagedCatalogError(path, "its checksum differs")

        def text(name: str) -> list[str]:
            return [_unescape(value) for value in columns[name]]

        def numbers(name: str) -> list[int]:
            return np.asarray(columns[name]).tolist()

        def if_stored(name: str) -> Iterable[int]:
            return numbers(name) if name in columns else repeat(0)

        contents = (content.tobytes() for content in np.asarray(columns["rows/content"]))
        row_keys = list(zip(contents, numbers("rows/view"), strict=True))
        items = map(
            Item,
            text("images/path"),
            map(sys.intern, text("images/label")),
            map(sys.intern, text("images/split")),
            text("images/group"),
            map(bool, numbers("images/carved")),
            (row_keys[row][0] for row in numbers("images/row")),
            numbers("images/stamp"),
            if_stored("images/lookalike"),
            if_stored("images/batch"),
            map(bool, if_stored("images/chosen")),
        )
        skipped = map(Skipped, text("skipped/path"), text("skipped/reason"))
        root = Path(_unescape(header["root"]))
        memory = MemoryReader({}, image_column="") if root == Path(IN_MEMORY) else None
        task = TASKS[header["task"]]
        dataset = Dataset(root, [], list(skipped), task, header.get("quantities", []), memory)
        dataset = dataset.with_everything(list(items))
        dataset.false_guesses = header.get("false_guesses", ())
        dataset.finds_groups = header.get("source", {}).get("options", {}).get("group_column") != NO_COLUMN
        layout = Layout.from_json(header["layout"])
        bases = {
            block: Basis(*(np.asarray(columns[name]) for name in basis_columns(block)))
            for block in layout.projected_blocks
        }
        return cls(
            layout=layout,
            bases=bases,
            dataset=dataset,
            hold_out=HoldOut(**header["carving"]),
            views=Views(**header["views"]),
            row_keys=row_keys,
            stored_images=len(columns["images/samples"]),
            weights_checksum=header["weights_checksum"],
            source=header.get("source", {}),
        )


def _checksum(header: Json, columns: Tables) -> str:
    covered = {name: value for name, value in header.items() if name not in ("checksum", "mpcache_version")}
    digest = xxhash.xxh3_64(json.dumps(covered, sort_keys=True).encode())
    for name, values in sorted(columns.items()):
        digest.update(name.encode())
        digest.update("\0".join(values).encode() if isinstance(values, list) else values.tobytes())
    return digest.hexdigest()


def _escape(text: str) -> str:
    """Percent-encode text if necessary. Both formats store UTF-8, but a file name can be any bytes."""
    if text.isprintable() and not text.startswith(ESCAPED):
        return text
    return ESCAPED + quote(text, errors="surrogateescape")


def _unescape(text: str) -> str:
    return unquote(text.removeprefix(ESCAPED), errors="surrogateescape") if text.startswith(ESCAPED) else text


def plan(blank: Catalog, dataset: Dataset, earlier: Catalog | None) -> Catalog:
    """Build the catalog from the settings in `blank`. Existing rows keep their places, even if unused."""
    remembered = []
    if earlier:
        dataset = replace(dataset, false_guesses=earlier.dataset.false_guesses)
        if (earlier.hold_out, earlier.dataset.finds_groups) == (blank.hold_out, dataset.finds_groups):
            remembered = earlier.dataset.items
    dataset = replace(with_guessed_groups(dataset), skipped=sorted(dataset.skipped))
    if earlier and dataset.finds_groups:
        dataset.items = _with_known_lookalikes(dataset.items, earlier.dataset.items)
    planned = assign_splits(dataset, blank.hold_out, remembered)
    return with_rows(replace(blank, row_keys=earlier.row_keys if earlier else []), planned)


def with_rows(catalog: Catalog, dataset: Dataset) -> Catalog:
    """Put this dataset into the catalog, and append the rows that it lacks."""
    row_keys = dict.fromkeys(catalog.row_keys)
    for view in range(catalog.views.count + 1):  # all plain images in the dataset's order, then view 1...
        keys = [(item.content, view) for item in dataset.everything if view in catalog.views.of(item)]
        row_keys.update(dict.fromkeys(keys))
    return replace(catalog, dataset=dataset, row_keys=list(row_keys))


def _with_known_lookalikes(items: list[Item], earlier: list[Item]) -> list[Item]:
    """An image keeps its number while all that the search went by is the same."""

    def key(item: Item) -> tuple[object, ...]:
        return item.content, item.label, item.group, item.given_split

    searched = [item for item in earlier if item.lookalike]
    numbers = {key(item): item.lookalike for item in searched}
    known = {name for item in searched for name in (item.content, item.path)}
    return [
        item._replace(lookalike=numbers.get(key(item), OUTDATED))
        if item.content in known or item.path in known
        else item
        for item in items
    ]
