"""Loading the images and the backbone for a training that runs the backbone."""

import logging
from dataclasses import replace

from mpcache.backbones import checkpoints
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone, restore_backbone
from mpcache.backbones.training_mode import add_drop_path
from mpcache.config.jobs import ProbeConfig
from mpcache.config.training import TrainConfig
from mpcache.data import in_memory
from mpcache.data.containers import is_folder, resolved
from mpcache.data.dataset import Dataset
from mpcache.data.loader import sample_images
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.sources import read_for_training
from mpcache.data.splits import HoldOut, announce_splits, assign_splits
from mpcache.data.survey import survey
from mpcache.data.workers import Decoders
from mpcache.errors import MpcacheError, some_of
from mpcache.files import is_cache_path
from mpcache.progress import log
from mpcache.ranks import Ranks
from mpcache.runs.run import Run
from mpcache.training.data import TrainingData
from mpcache.training.tuned_network import configured_tuning
from mpcache.tuning.tuned import require_supported


def load_with_backbone(config: ProbeConfig, ranks: Ranks) -> TrainingData:
    """Settings that cannot work are refused before the images are read, which can take long."""
    earlier = Run.load(config.train.tuning.init) if config.train.tuning.init else None
    if config.train.tune:
        configured_tuning(config.train, earlier)
    data = _behind_cache(config, ranks) if is_cache_path(config.source) else _from_images(config, ranks)
    return replace(data, earlier=earlier)


def _from_images(config: ProbeConfig, ranks: Ranks) -> TrainingData:
    # This is `extract`'s default split. --seed leaves it alone, so that seeds can be compared.
    hold_out = HoldOut(fraction=config.reading.val_fraction)
    listed = ranks.on_first(lambda: read_for_training(config.source, config.reading).dataset)
    backbone = _prepared(load_backbone(config.backbone), config.train)
    shape, spec = backbone.measure(), backbone.spec
    ranks.require_same(spec.weights_hash, f"weights for {spec.name}")

    def checked() -> Dataset:
        with _checkers(config) as decoders:  # they decode each file, so that no epoch meets a broken one
            dataset = survey(listed, spec.preprocessing, decoders, decodes=True)
        refuse_skipped(
            dataset.root, dataset.skipped, strict=config.execution.strict, any_left=bool(dataset.items)
        )
        report_skipped(dataset.skipped)
        dataset = assign_splits(dataset, hold_out)
        announce_splits(dataset, hold_out)
        return dataset

    dataset = ranks.on_first(checked)
    return TrainingData(
        path=config.source,
        dataset=dataset,
        backbone=spec,
        shape=shape,
        samples=sample_images(dataset, spec.preprocessing),
        embedded_backbone=checkpoints.serialise(backbone.model) if spec.needs_embedding else None,
        model=backbone,
    )


def _behind_cache(config: ProbeConfig, ranks: Ranks) -> TrainingData:
    """The very weights that a cache was made from and, for live training, the very images."""
    data, root = TrainingData.of_cache(config.source), config.reading.root
    backbone = _prepared(restore_backbone(data.backbone, data.embedded_backbone), config.train)
    if config.train.cached_block:
        return replace(data, model=backbone)
    dataset = replace(data.dataset, root=resolved(root)) if root else data.dataset
    reason = (
        f"--tune {config.train.tune} changes the features with every step, so the cached ones cannot be used"
    )
    if block := config.train.tuning.from_block:
        reason = f"{data.path} lacks block {block}, which `mpcache extract --blocks {block}` would add"
    log.log(
        logging.WARNING if block else logging.INFO,
        "%s. Training live on the images in %s.",
        reason,
        dataset.root,
    )
    ranks.on_first(lambda: _require_unchanged(dataset, data, config))
    return replace(data, dataset=dataset, model=backbone)


def _prepared(backbone: Backbone, config: TrainConfig) -> Backbone:
    if config.tune:
        require_supported(config.tune, backbone, config.tuning.from_block)
    if config.augmentation.drop_path:
        add_drop_path(backbone.model, config.augmentation.drop_path, backbone.spec.name)
    if config.tuning.grad_checkpointing:
        try:
            backbone.model.set_grad_checkpointing(True)
        except (AssertionError, AttributeError):
            raise MpcacheError(
                f"timm has no --grad-checkpointing for {backbone.spec.name}. Use --accumulate."
            ) from None
    return backbone


def _checkers(config: ProbeConfig) -> Decoders:
    """The backbone is not running yet, so checking the files may take as many cores as feeding a GPU."""
    return Decoders(config.execution.workers, accelerated=True)


def _require_unchanged(dataset: Dataset, data: TrainingData, config: ProbeConfig) -> None:
    if dataset.root == in_memory.ROOT:
        if not in_memory.mounted_reader().parts:
            raise MpcacheError(f"Live training needs the images of {data.path}. Give their dataset instead.")
    elif not is_folder(dataset.root):
        raise MpcacheError(
            f"Live training needs the images of {data.path}, and {dataset.root} is not a folder. "
            "If they have moved, give their folder with --root."
        )
    with _checkers(config) as decoders:
        found = survey(replace(dataset, skipped=[]), data.backbone.preprocessing, decoders, dataset)
    recorded = {item.path: item.content for item in dataset.items}
    faults = {
        "Missing or unreadable": [skip.path for skip in found.skipped],
        "Edited": [item.path for item in found.items if item.content != recorded[item.path]],
    }
    if problems := [f"{kind}: {some_of(paths, 10)}" for kind, paths in faults.items() if paths]:
        raise MpcacheError(
            f"The images in {dataset.root} are not those of {data.path}. {'. '.join(problems)}. If they "
            "have moved, give their folder with --root; if they were meant to change, run "
            "`mpcache extract` again."
        )
