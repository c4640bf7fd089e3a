"""Training one run, and saving it with its report."""

import time
from dataclasses import replace
from pathlib import Path

from mpcache import files
from mpcache.config.inputs import FIXED_BY_EXTRACT
from mpcache.config.jobs import RECIPE_SETTINGS, ExtractConfig, ProbeConfig
from mpcache.devices import Hardware, resolve_precision
from mpcache.experiments.input_hashes import hash_of, weights_hash
from mpcache.progress import warn
from mpcache.ranks import Ranks
from mpcache.report import documents
from mpcache.report.rows import ResultRow, Trial
from mpcache.runs.run import require_room_for_run
from mpcache.specs import Json
from mpcache.training.block_search import BlockSearch
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.data import TrainingData
from mpcache.training.recording import TrainingResult
from mpcache.training.trainer import Trainer

# A run records the model, the rates and the seed that these settings came to.
RECORDED_AS_RESOLVED = ("head", "tune", "base_lr", "seeds")


def train_and_save(config: ProbeConfig, path: Path, ranks: Ranks, inputs_hash: str | None = None) -> Json:
    """Train one run and save it at `path`. A series gives `inputs_hash`, to recognise the run later."""
    started, force, hardware = (
        time.perf_counter(),
        config.execution.force,
        Hardware.of(config.execution, ranks),
    )
    ranks.on_first(lambda: require_room_for_run(path, force, documents.NAMES))
    data = load_data(config, hardware)
    checkpointer = Checkpointer(path, ranks, force) if config.train.runs_backbone else None
    searches = BlockSearch.applies(config.train, data)
    trainer = (
        BlockSearch(config.train, data, hardware)
        if searches
        else Trainer(config.train, data, hardware, checkpointer)
    )
    warn(known_warnings := data.warnings(config.train.balance))

    [result] = trainer.train()

    facts = result.run.training
    warn(new_warnings := facts["warnings"][len(known_warnings) :])
    facts["warnings"] = config.notices + facts["warnings"]
    facts["seconds"]["total"] = time.perf_counter() - started
    facts["settings"] = _recorded_settings(config, facts["settings"], hardware, inputs_hash)

    def save() -> None:
        report = _report(result, data, path, data.report_warnings(config.train.balance) + new_warnings)
        require_room_for_run(path, force, documents.NAMES)  # files may have been put there meanwhile
        result.run.save(path, report)

    ranks.on_first(save)
    if checkpointer:
        checkpointer.remove()
    summary = {
        name: value for name, value in facts.items() if name not in ("settings", "history", "versions")
    }
    summary |= {"blocks": result.run.blocks, "from_block": result.run.from_block}
    return summary | {"skipped": [skip._asdict() for skip in data.dataset.skipped]}


def load_data(config: ProbeConfig, hardware: Hardware) -> TrainingData:
    if config.cache_dir:
        config = replace(config, source=_extracted(config, config.cache_dir, hardware))
    data: TrainingData
    if config.train.reads_text:
        from mpcache.training.text_data import load_texts

        data = load_texts(config, hardware.ranks)
    elif config.train.runs_backbone:
        from mpcache.training.live_data import load_with_backbone  # a head on a cache does without timm

        data = load_with_backbone(config, hardware.ranks)
    else:
        data = TrainingData.of_cache(config.source)
    return data.with_shots(config.series.shots[0], config.train.seed) if config.series.shots else data


def _extracted(config: ProbeConfig, folder: Path, hardware: Hardware) -> Path:
    """A cache of the source in that folder. Other settings give it another name, so none is replaced."""
    from mpcache.extraction.extractor import extract_features  # it imports timm

    requested = config.requested
    options = {name: requested[name] for name in (*FIXED_BY_EXTRACT, "root") if name in requested}
    options["precision"] = resolve_precision(config.train.precision, hardware.device)
    if blocks := config.train.blocks or config.train.cached_block:
        options["blocks"] = blocks
    suffix = hash_of(str(config.source.resolve()), options, weights_hash(config))[:8]
    cache = folder / files.named_after(config.source, f"-{suffix}.zarr")
    options |= {
        name: requested[name] for name in ("source", "device", "workers", "strict") if name in requested
    }
    extract_features(ExtractConfig.of(options), cache)
    return cache


def _recorded_settings(config: ProbeConfig, used: Json, hardware: Hardware, inputs_hash: str | None) -> Json:
    """The requested settings, under those that the trainer used. Together they repeat the run."""
    names = [
        name for name in RECIPE_SETTINGS if name in config.requested and name not in RECORDED_AS_RESOLVED
    ]
    settings = {name: config.requested[name] for name in names} | used
    if not files.is_cache_path(config.source):
        settings["backbone"] = config.backbone.backbone
    if config.cache_dir:  # the head may have trained in another precision than the one that made its cache
        settings["precision"] = resolve_precision(config.train.precision, hardware.device)
    return settings | ({"inputs": inputs_hash} if inputs_hash else {})


def _report(result: TrainingResult, data: TrainingData, path: Path, warnings: list[str]) -> dict[str, bytes]:
    row = ResultRow(str(data.path), data.dataset, [Trial(str(path), *result)])
    summary = row.as_json()
    return documents.documents(documents.results_of([summary], summary, row, warnings), [row], row)
