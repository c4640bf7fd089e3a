"""What an existing cache supplies to `extract`, so that updating it needs no flag repeated."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone, restore_backbone, with_given_settings
from mpcache.cache.catalog import Catalog
from mpcache.cache.store import Store
from mpcache.config.inputs import RANDOM_WEIGHTS, SourceConfig
from mpcache.config.jobs import ExtractConfig
from mpcache.config.setting import given_values
from mpcache.data.containers import is_container, is_folder, resolved
from mpcache.data.dataset import Dataset
from mpcache.data.layouts.choosing import FIRST_RELEASE
from mpcache.data.sources import UNLABELLED, Source
from mpcache.data.tables.columns import (
    ANY_COLUMN,
    NO_COLUMN,
    UNNAMED_LABEL,
    USUAL_NAMES,
    Columns,
    MissingColumnError,
    NoLabelTableError,
)
from mpcache.data.tables.reading import open_tables
from mpcache.errors import MpcacheError, flag
from mpcache.extraction.pools import random_picks
from mpcache.extraction.update import refuse_other_settings
from mpcache.runtime.progress import log
from mpcache.specs import Json, differences, size_text

OPTIONS_OF_A_TASK = ("label_column", "label_separator", "decimal_mark")
AUDIT_COLUMNS = {"suspicion", "duplicate_of"}
AUDIT_RECORD = "audit.json"
KEPT_FOR_AN_AUDIT = ("task", "label_case", "decimal_mark")


class ExistingCache(NamedTuple):
    path: Path
    catalog: Catalog  # without its images and rows, since every rank gets a copy
    weights: bytes | None  # the embedded backbone, if there is one and it is intact
    is_partly_labelled: bool

    @classmethod
    def of(cls, store: Store, catalog: Catalog) -> Self:
        views = replace(catalog.views, flip=catalog.views.flip and catalog.has_views)
        dataset = replace(catalog.dataset, items=[], skipped=[], pool=[])
        settings = replace(catalog, dataset=dataset, views=views, row_keys=[])
        return cls(store.path, settings, store.intact_weights(catalog), catalog.dataset.is_partly_labelled)

    def complete(self, config: ExtractConfig, source: Source) -> ExtractConfig:
        """Fill in the storage settings that the user left out with those of this cache."""
        layout = self.catalog.layout
        views = self.catalog.views
        hold_out = self.catalog.hold_out
        recorded = {
            "dtype": layout.dtype,
            "summary_only": layout.summary_only,
            "pool": layout.backbone.pool,
            "views": views.count,
            "flip": views.flip,
            "val_fraction": hold_out.fraction,
            "seed": hold_out.seed,
            "unlabelled": self._is_unlabelled() and bool(source.memory or source.holds_images),
        }
        if str(resolved(source.path)) == self.catalog.source.get("pool"):
            recorded["unlabelled"] = True
        if config.cache.unlabelled and not (self._is_unlabelled() or self.is_partly_labelled):
            raise MpcacheError(
                f"{self.path} has labels, which --unlabelled would drop. Choose another output with -o, or "
                "replace it with --force."
            )
        precision = layout.precision if config.cache.precision == "auto" else config.cache.precision
        blocks = [*layout.block_numbers, *config.cache.blocks]
        return ExtractConfig.of(recorded | config.requested | {"precision": precision, "blocks": blocks})

    def read_source(self, source: Source, config: ExtractConfig) -> tuple[Dataset, Json]:
        """Read the source as it was read before, as far as the user and the table's columns allow."""
        dataset, record = self._read_source(source, config)
        earlier = self.catalog.source
        if config.cache.unlabelled and not self._is_unlabelled():
            return dataset, earlier | {"pool": record["path"]}
        pool = earlier.get("path") if self._is_unlabelled() else earlier.get("pool")
        is_pool_apart = pool and pool != record.get("path") and record.get("reading") != UNLABELLED
        return dataset, record | {"pool": pool} if is_pool_apart else record

    def _read_source(self, source: Source, config: ExtractConfig) -> tuple[Dataset, Json]:
        if config.cache.unlabelled:
            views = 0 if self.is_partly_labelled else config.cache.views  # they are for its labelled images
            return read_source(source, replace(config, cache=replace(config.cache, views=views)))
        recorded = self._reading_options(source, config)
        root = self.catalog.dataset.root
        if random_picks(source) is not None:  # it adds to what the source gave, which stays on record
            if not (config.reading.root or is_folder(root)):
                raise MpcacheError(
                    f"The cache's images are no longer in {root}. Give their folder with --root."
                )
            options = {
                "root": root,
                "task": self.catalog.dataset.task.name,
                "label_case": recorded.get("label_case"),
            }
            given = {name: config.requested.get(name) or value for name, value in options.items()}
            return read_source(source, ExtractConfig.of(given_values(given)))[0], self.catalog.source
        if is_audit_table(source):  # its columns are ours, whatever those of the user's table were
            options = {name: value for name, value in recorded.items() if name in KEPT_FOR_AN_AUDIT}
            if not self.catalog.dataset.finds_groups:
                options["group_column"] = NO_COLUMN
            if quantities := self.catalog.dataset.quantities:
                options["label_column"] = ",".join(quantities)
            dataset, record = read_source(source, ExtractConfig.of(options | config.requested), None, root)
            return dataset, record | {"options": record["options"] | self.catalog.source.get("options", {})}
        reading = self._recorded_reading(source, config)
        while True:
            try:
                return read_source(source, ExtractConfig.of(recorded | config.requested), reading, root)
            except NoLabelTableError as error:
                # If no header was found at all, any of the recorded columns may be the cause.
                roles = [error.role] if isinstance(error, MissingColumnError) else USUAL_NAMES
                inherited = recorded.keys() - config.requested.keys()
                gone = [role for role in roles if f"{role}_column" in inherited]
                if not gone:
                    raise
                column = recorded.pop(f"{gone[0]}_column")
                log.warning("The table no longer has the cache's %s column, %s.", gone[0], column)

    def backbone(self, config: ExtractConfig) -> Backbone:
        """Load the cache's backbone. Refuse settings that would change its features."""
        recorded = self.catalog.layout.backbone
        given = config.backbone
        name = config.requested.get("backbone", recorded.name)
        is_same_name = name == recorded.name
        # Weights that the user points to are loaded and compared, since they may have changed.
        names_folder = "backbone" in config.requested and Path(name).is_dir()
        is_named = given.weights or not is_same_name or names_folder
        arguments = (recorded.arguments if is_same_name else {}) | given.arguments
        resized = replace(recorded.preprocessing, crop=given.size or recorded.preprocessing.crop)
        wanted = replace(recorded, preprocessing=with_given_settings(resized, given), pool=given.pool)
        wanted = wanted if is_named else replace(wanted, arguments=arguments)
        refuse_other_settings(self.path, recorded, differences(recorded.fingerprint(), wanted.fingerprint()))
        if not is_named and (self.weights or not recorded.needs_embedding):
            return restore_backbone(recorded, self.weights)
        if not is_named and recorded.origin == "file":
            raise MpcacheError(
                f"The backbone's weights inside {self.path} are damaged. "
                "Give its --backbone or --weights again."
            )
        weights = given.weights or (RANDOM_WEIGHTS if is_same_name and recorded.origin == "random" else None)
        size = size_text(resized.crop)
        settings = replace(given, backbone=name, weights=weights, img_size=size, backbone_args=arguments)
        loaded = load_backbone(settings)
        return Backbone(loaded.model, replace(loaded.spec, preprocessing=recorded.preprocessing))

    def _is_unlabelled(self) -> bool:
        return self.catalog.source.get("reading") == UNLABELLED

    def _was_folder(self) -> bool:
        root = str(self.catalog.dataset.root)
        return self.catalog.source.get("path", root) == root

    def _recorded_reading(self, source: Source, config: ExtractConfig) -> str | None:
        """How the source was read before, unless the user now asks for something else."""
        record = self.catalog.source
        new_options = config.requested.keys() - record.get("options", {}).keys()
        if config.reading.group_column in (NO_COLUMN, ANY_COLUMN):
            new_options.discard("group_column")
        if any(name == "class_depth" or name.endswith("_column") for name in new_options):
            return None
        if source.holds_images != self._was_folder() or self._is_unlabelled():
            return None
        return record.get("reading", None if is_container(source.path) else FIRST_RELEASE)

    def _reading_options(self, source: Source, config: ExtractConfig) -> Json:
        path = resolved(source.path)
        record = self.catalog.source
        dataset = self.catalog.dataset
        options = dict(record.get("options", {}))
        if source.holds_images and ("class_depth" in config.requested or not (record and self._was_folder())):
            return {name: value for name, value in options.items() if name == "label_case"}
        if not self._recorded_reading(source, config):
            options.pop("class_depth", None)
        if not record and dataset.quantities not in ([], [UNNAMED_LABEL]):  # a cache of the first release
            options["label_column"] = ",".join(dataset.quantities)
        if path.parent != Path(record.get("path", path)).parent:
            options.pop("root", None)
        if config.requested.get("task", dataset.task.name) != dataset.task.name:
            options = {name: value for name, value in options.items() if name not in OPTIONS_OF_A_TASK}
        return options | {"task": dataset.task.name}


def is_audit_table(source: Source) -> bool:
    """People copy it, save it in other formats and delete its columns, so either sign counts."""
    if source.holds_images or not source.path.is_file():
        return False
    with suppress(MpcacheError), open_tables(source.path, Columns()) as tables:
        if not AUDIT_COLUMNS.isdisjoint(tables[0].header or ()):
            return True
    return (source.path.parent / AUDIT_RECORD).is_file()


def read_source(
    source: Source, config: ExtractConfig, reading: str | None = None, cached_root: Path | None = None
) -> tuple[Dataset, Json]:
    """Read the dataset, and return it with the options that let a later update read it the same way."""
    names = SourceConfig.settings().keys() - {"task", "val_fraction"}  # the cache stores those two itself
    options = {name: value for name, value in sorted(config.requested.items()) if name in names}
    if config.reading.root:
        options["root"] = str(resolved(config.reading.root))
    if config.cache.unlabelled:
        unsupported = sorted(options.keys() - {"path_column", "root", "group_column"})
        if config.cache.views:
            unsupported.append("views")
        if unsupported:
            raise MpcacheError(
                f"{flag(unsupported[0])} is for labelled images. Leave it out, or leave out --unlabelled."
            )
        dataset = source.read_unlabelled(config.reading)
    else:
        dataset = source.read_for_training(config.reading, reading, cached_root)
    record = {"path": str(resolved(source.path)), "options": options}
    if dataset.reading != FIRST_RELEASE:
        record["reading"] = dataset.reading
    return dataset, record
