"""The settings that an existing cache supplies, so that updating it needs no flag repeated."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Self

from mpcache import files
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import RANDOM, BackboneChoice, load_backbone, restore_backbone
from mpcache.cache.layout import Layout, feature_fingerprint
from mpcache.cache.store import Store
from mpcache.data.columns import MissingColumnError
from mpcache.data.dataset import Dataset
from mpcache.data.table_rows import UNNAMED_LABEL
from mpcache.errors import MpcacheError
from mpcache.jobs.arguments import SOURCE_ARGUMENTS, Arguments
from mpcache.jobs.backbone_arguments import backbone_choice
from mpcache.jobs.cache_update import refuse_other_settings
from mpcache.progress import log
from mpcache.specs import BackboneSpec, Json, differences

OPTIONS_OF_A_TASK = ("label_column", "label_separator", "decimal_mark")


class Remembered(NamedTuple):
    path: Path
    layout: Layout
    weights: bytes | None  # the embedded backbone, if there is one and it is intact
    task: str
    quantities: list[str]
    source: Json

    @classmethod
    def of(cls, store: Store) -> Self | None:
        """Only the holder of the cache's lock may call this."""
        store.recover()
        if files.is_vacant(store.path):
            return None
        catalog = store.read_catalog()
        dataset, weights = catalog.dataset, store.intact_weights(catalog)
        return cls(store.path, catalog.layout, weights, dataset.task, dataset.quantities, catalog.source)

    def read_source(self, arguments: Arguments) -> tuple[Dataset, Json]:
        """Read the source as it was read before, wherever the arguments leave that open. Also its record."""
        options = self._options_for(arguments)
        while True:
            merged = arguments.above(options)
            try:
                return merged.source().read(), source_record(merged)
            except MissingColumnError as error:
                name = f"{error.role}_column"
                if name not in options or arguments.get(name):
                    raise
                log.warning(
                    "The table no longer has the cache's %s column, %s.", error.role, options.pop(name)
                )

    def _options_for(self, arguments: Arguments) -> Json:
        source, options = Path(arguments.get("source")).resolve(), dict(self.source.get("options", {}))
        if source.is_dir():
            return {name: value for name, value in options.items() if name == "label_case"}
        if not self.source and self.quantities not in ([], [UNNAMED_LABEL]):  # a cache of the first release
            options["label_column"] = ",".join(self.quantities)
        if source.parent != Path(self.source.get("path", source)).parent:
            options.pop("root", None)
        if arguments.get("task", self.task) != self.task:
            options = {name: value for name, value in options.items() if name not in OPTIONS_OF_A_TASK}
        return options | {"task": self.task}

    def backbone(self, arguments: Arguments) -> Backbone:
        """The cache's backbone. Arguments that would change its features are refused."""
        recorded, choice = self.layout.backbone, backbone_choice(arguments)
        wanted = _with_given_settings(recorded, choice, arguments)
        names_weights = choice.weights or (
            arguments.get("backbone") and (choice.name != recorded.name or Path(choice.name).is_dir())
        )
        if not names_weights:
            wanted = replace(wanted, arguments=recorded.arguments | choice.arguments)
        refuse_other_settings(self.path, recorded, differences(*map(feature_fingerprint, (recorded, wanted))))
        if not names_weights and (self.weights or not recorded.needs_embedding):
            return restore_backbone(recorded, self.weights)
        if not names_weights and recorded.origin == "file":
            raise MpcacheError(
                f"The backbone's weights inside {self.path} are damaged. "
                "Give its --backbone or --weights again."
            )
        loaded = load_backbone(_choice_like(recorded, choice, arguments))
        return Backbone(
            loaded.model, replace(loaded.spec, preprocessing=recorded.preprocessing, pool=recorded.pool)
        )


def source_record(arguments: Arguments) -> Json:
    """What a cache keeps, so that its source can be read in the same way again."""
    options = arguments.among(name for name in SOURCE_ARGUMENTS if name != "task")
    if root := arguments.get("root"):
        options["root"] = str(Path(root).resolve())
    return {"path": str(Path(arguments.get("source")).resolve()), "options": options}


def _with_given_settings(
    recorded: BackboneSpec, choice: BackboneChoice, arguments: Arguments
) -> BackboneSpec:
    old, side = recorded.preprocessing, choice.side or recorded.preprocessing.crop
    preprocessing = replace(
        old,
        crop=side,
        resize=int(side / choice.crop_pct) if choice.crop_pct else old.resize,
        resize_mode=choice.resize_mode or old.resize_mode,
        mean=choice.mean or old.mean,
        std=choice.std or old.std,
        bands=choice.pixel_rule.bands or old.bands,
        window=choice.pixel_rule.window or old.window,
    )
    return replace(recorded, preprocessing=preprocessing, pool=arguments.get("pool", recorded.pool))


def _choice_like(recorded: BackboneSpec, choice: BackboneChoice, arguments: Arguments) -> BackboneChoice:
    name = arguments.get("backbone", recorded.name)
    is_same_model = name == recorded.name
    return replace(
        choice,
        name=name,
        weights=choice.weights or (RANDOM if is_same_model and recorded.origin == "random" else None),
        img_size=recorded.preprocessing.crop,
        arguments=(recorded.arguments if is_same_model else {}) | choice.arguments,
    )
