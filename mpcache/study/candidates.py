"""A candidate of a study: its data, and the hash by which its finished run is recognised."""

import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import xxhash

from mpcache.cache.codec import bases_checksum
from mpcache.config.inputs import FIXED_BY_EXTRACT
from mpcache.config.jobs import RECIPE_SETTINGS, ExtractConfig, ProbeConfig
from mpcache.data.dataset import Dataset
from mpcache.data.formats import UnreadableImageError
from mpcache.data.images.samples import checked_status
from mpcache.data.sources import Source
from mpcache.papers.few_shot import few_shots
from mpcache.runs.run import Run
from mpcache.runtime import files
from mpcache.runtime.devices import Hardware, resolve_precision
from mpcache.runtime.progress import silenced
from mpcache.runtime.version import __version__
from mpcache.specs import Json, to_json
from mpcache.training.data import TrainingData

# A run records the model, the learning rates and the seed that these settings came to.
RECORDED_AS_RESOLVED = ("head", "tune", "base_lr", "seeds")


@dataclass(frozen=True)
class Candidate:
    name: str  # of its run's folder
    source: Source
    config: ProbeConfig
    row: str = ""  # the seeds of one model share this; by default, it is the name
    time_fraction: float | None = None  # of the time left. With this, it is left out if it fails or overruns.
    may_shorten: bool = False  # whether it may get fewer epochs, to fit the time
    searched: Run | None = None  # the run of which this is the refit

    def recorded_settings(self, used: Json, data: TrainingData, hardware: Hardware) -> Json:
        """The requested settings, under those that the trainer `used`. Together they repeat the run."""
        config = self.config
        names = [name for name in RECIPE_SETTINGS if name not in RECORDED_AS_RESOLVED]
        settings = _among(config.requested, names) | used
        if not self.source.is_cache:
            settings["backbone"] = config.backbone.backbone
        if not (self.source.is_cache or self.source.is_text):  # as a recipe, the run skips the pilot
            settings = data.backbone.preprocessing.chosen_settings() | settings
        if config.cache_dir:  # the head may have trained in another precision than its cache was made in
            settings["precision"] = resolve_precision(config.train.precision, hardware.device)
        return settings


class Inputs:
    """Loads and hashes the candidates' data. Those on one cache or source share the work."""

    def __init__(self, hardware: Hardware) -> None:
        self._hardware = hardware
        self._caches: dict[Path, TrainingData] = {}
        self._hashes: dict[Path, str] = {}

    def cached(self, source: Source) -> TrainingData:
        if source.path not in self._caches:
            data = TrainingData.of_cache(source.path)
            self._caches[source.path] = data.with_dataset(data.dataset.located(memory=source.memory))
        return self._caches[source.path]

    def hold_out_alike(self, source: Source, model: Dataset) -> None:
        """Take another cache's held-out images and look-alikes, since each backbone finds its own."""
        data = self.cached(source)
        theirs = {(item.content, item.given_split): item for item in model.items}
        pairs = ((item, theirs[item.content, item.given_split]) for item in data.dataset.items)
        items = [item._replace(split=other.split, lookalike=other.lookalike) for item, other in pairs]
        self._caches[source.path] = data.with_dataset(replace(data.dataset, items=items))

    def load(self, candidate: Candidate) -> TrainingData:
        """Settings that cannot work are refused before the images are read, which can take long."""
        config = candidate.config
        source = self._extracted(candidate, config.cache_dir) if config.cache_dir else candidate.source
        data = self._with_backbone(source, config) if config.train.runs_backbone else self.cached(source)
        if config.series.shots:
            return data.with_dataset(few_shots(data.dataset, config.series.shots[0], config.train.seed))
        return data

    def hash(self, candidate: Candidate) -> str:
        """This changes with the candidate's settings and files, and is taken without reading the images."""
        source = candidate.source
        config = candidate.config
        if source.path not in self._hashes:
            self._hashes[source.path] = self._hardware.ranks.on_first(lambda: self._data_hash(source, config))
        ignored = ("root",) if source.is_cache else ()
        settings = {name: config.requested.get(name) for name in RECIPE_SETTINGS if name not in ignored}
        return hash_values(settings, self._hashes[source.path], _weights_hash(config), __version__)

    def _data_hash(self, source: Source, config: ProbeConfig) -> str:
        if source.is_cache:
            data = self.cached(source)
            assert data.cache
            catalog = data.cache.catalog
            settings = (
                catalog.layout.as_json(),
                to_json(catalog.views),
                bases_checksum(catalog.bases.values()),
            )
            return hash_values(*settings, hash_items(data.dataset))
        with silenced():  # training reads it again, and reports on it
            dataset = source.read(config.reading)
        return hash_values(
            _files_hash(dataset.root / item.path for item in dataset.items), hash_items(dataset)
        )

    def _with_backbone(self, source: Source, config: ProbeConfig) -> TrainingData:
        # A head on a cache does without timm, which these import.
        from mpcache.training.live_data import load_images, with_backbone
        from mpcache.training.tuned_network import configured_tuning

        earlier = Run.load(config.train.tuning.init) if config.train.tuning.init else None
        if config.train.tune:
            configured_tuning(config.train, earlier)
        if source.is_text:
            from mpcache.training.texts import load_texts

            return load_texts(source, config, earlier, self._hardware.ranks)
        if not source.is_cache:
            return load_images(source, config, earlier, self._hardware)
        data = self.cached(source)
        data = data.with_dataset(data.dataset.located(config.reading.root))
        return with_backbone(data, config, earlier, self._hardware.ranks)

    def _extracted(self, candidate: Candidate, folder: Path) -> Source:
        """A cache of the source in that folder. Other settings give it another name, so none is replaced."""
        from mpcache.extraction.extractor import start_extraction

        config = candidate.config
        source = candidate.source
        options = _among(config.requested, (*FIXED_BY_EXTRACT, "root"))
        options["precision"] = resolve_precision(config.train.precision, self._hardware.device)
        if blocks := config.train.blocks or config.train.cached_block:
            options["blocks"] = blocks
        suffix = hash_values(str(source.path.resolve()), options, _weights_hash(config))[:8]
        cache = folder / files.named_after(source.path, f"-{suffix}.zarr")
        options |= _among(config.requested, ("recipe", "device", "workers", "strict"))
        if cache not in self._caches:
            self._caches.clear()  # a series of tasks would otherwise hold them all
            with start_extraction(source, ExtractConfig.of(options), cache) as extraction:
                extraction.keeps_pool = False
                extraction.run()
        return replace(source, path=cache)


def hash_values(*values: object) -> str:
    return xxhash.xxh3_64_hexdigest(json.dumps(values, sort_keys=True).encode())


def hash_items(dataset: Dataset) -> str:
    table = xxhash.xxh3_64(ascii((dataset.task.name, dataset.quantities)).encode())
    for item in dataset.items:
        table.update(ascii((item.path, item.label, item.split, item.group, item.content)).encode())
    return table.hexdigest()


def _among(settings: Json, names: Iterable[str]) -> Json:
    return {name: settings[name] for name in names if name in settings}


def _weights_hash(config: ProbeConfig) -> str:
    places = map(Path, _among(config.requested, ("backbone", "weights", "init")).values())
    return _files_hash(path for place in places for path in (place, *sorted(place.glob("*"))))


def _files_hash(paths: Iterable[Path]) -> str:
    running = xxhash.xxh3_64()
    for path in paths:
        with suppress(OSError, UnreadableImageError):
            status = checked_status(path)
            running.update(ascii((path.name, status.st_size, status.st_mtime_ns)).encode())
    return running.hexdigest()
