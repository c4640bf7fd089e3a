"""Loading the images and the backbone for a training that runs the backbone."""

import logging
from dataclasses import replace

from torch import Tensor

from mpcache.backbones import checkpoints
from mpcache.backbones.backbone import Backbone, add_drop_path
from mpcache.backbones.loading import load_backbone, restore_backbone
from mpcache.config.jobs import ProbeConfig
from mpcache.config.training import TrainConfig
from mpcache.data.checks import refuse_lost_classes, refuse_skipped, report_skipped
from mpcache.data.containers import is_folder
from mpcache.data.dataset import Dataset, Item
from mpcache.data.images.workers import Decoders
from mpcache.data.scan import scan
from mpcache.data.sources import Source
from mpcache.data.splits import HoldOut, announce_dataset, announce_splits, assign_splits
from mpcache.errors import MpcacheError, shortlist
from mpcache.extraction.defaults import apply_settings, choose_settings
from mpcache.metrics.lookalikes import regrouped
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware, backbone_batch_size
from mpcache.runtime.progress import log, silenced
from mpcache.runtime.ranks import Ranks
from mpcache.training.data import TrainingData
from mpcache.training.live_split import LiveSplit
from mpcache.tuning.tuned import require_supported


def load_images(source: Source, config: ProbeConfig, earlier: Run | None, hardware: Hardware) -> TrainingData:
    ranks = hardware.ranks
    # This is `extract`'s default split. --seed leaves it alone, so that seeds can be compared.
    hold_out = HoldOut(fraction=config.reading.val_fraction)
    listed = ranks.on_first(lambda: source.read_for_training(config.reading)).located(memory=source.memory)
    backbone = _prepared(load_backbone(config.backbone), config.train)
    shape = backbone.measure()
    ranks.require_same(backbone.spec.weights_hash, f"weights for {backbone.spec.name}")

    def checked() -> Dataset:
        with _checkers(config) as decoders:  # they decode each file, so that no epoch meets a broken one
            dataset = scan(listed, backbone.spec.preprocessing, decoders, decodes=True)
        refuse_skipped(dataset, dataset.skipped, strict=config.execution.strict, any_left=bool(dataset.items))
        refuse_lost_classes(listed, dataset)
        report_skipped(dataset.skipped)
        announce_dataset(dataset)
        with silenced():  # the split is not final yet
            return assign_splits(dataset, hold_out)

    dataset = ranks.on_first(checked).located(memory=source.memory)
    if earlier and not earlier.tokenizer:
        chosen = earlier.backbone.preprocessing.chosen_settings() | config.requested
    else:
        chosen = ranks.on_first(lambda: choose_settings(dataset, backbone, config.requested, hardware.device))
    apply_settings(backbone, chosen)
    data = TrainingData(
        path=source.path,
        dataset=dataset,
        backbone=backbone.spec,
        shape=shape,
        embedded_backbone=checkpoints.serialise(backbone.model) if backbone.spec.needs_embedding else None,
        model=backbone,
        earlier=earlier,
    )
    if any(item.auto_split for item in dataset.items):  # for given splits, it is not worth a pass
        dataset = _regrouped(data, config.train, hold_out, hardware)
    announce_splits(dataset, hold_out)
    return data.with_dataset(dataset)


def _regrouped(data: TrainingData, config: TrainConfig, hold_out: HoldOut, hardware: Hardware) -> Dataset:
    """Hold out anew, after a pass of the frozen backbone has shown the training images' look-alikes."""
    assert data.model
    frozen = replace(config, tune=None)
    training = replace(data.dataset, items=[item for item in data.dataset.items if item.auto_split])
    with Decoders(hardware.workers, hardware.is_accelerated) as decoders:

        def summaries_of(items: list[Item]) -> Tensor:
            batch = backbone_batch_size(hardware.device)
            return LiveSplit(data, items, frozen, hardware, decoders, batch).summaries().summary.cpu()

        found = regrouped(training, hold_out, summaries_of).items
    data.model.cpu()
    found_in_order = iter(hardware.ranks.on_first(lambda: found))  # the ranks' rounding must not part them
    items = [next(found_in_order) if item.auto_split else item for item in data.dataset.items]
    return replace(data.dataset, items=items)


def with_backbone(data: TrainingData, config: ProbeConfig, earlier: Run | None, ranks: Ranks) -> TrainingData:
    """Add the very weights that a cache was made from and, for live training, check for the very images."""
    train = config.train
    backbone = _prepared(restore_backbone(data.backbone, data.embedded_backbone), train)
    data = replace(data, model=backbone, earlier=earlier, results={})
    if train.cached_block:
        return data
    level = logging.INFO
    reason = f"The tuning {train.tune} changes the features with every step, so it cannot use the cached ones"
    if block := train.tuning.from_block:
        level = logging.WARNING
        reason = f"{data.path} lacks block {block}, which `mpcache extract --blocks {block}` would add"
    log.log(level, "%s. Training live on the images in %s.", reason, data.dataset.root)
    ranks.on_first(lambda: _require_unchanged(data, config))
    return data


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


def _require_unchanged(data: TrainingData, config: ProbeConfig) -> None:
    dataset = data.dataset
    if dataset.memory:
        if not dataset.memory.parts:
            raise MpcacheError(f"Live training needs the images of {data.path}. Give their dataset instead.")
    elif not is_folder(dataset.root):
        raise MpcacheError(
            f"Live training needs the images of {data.path}, and {dataset.root} is not a folder. "
            "If they have moved, give their folder with --root."
        )
    with _checkers(config) as decoders:
        found = scan(replace(dataset, skipped=[]), data.backbone.preprocessing, decoders, dataset)
    recorded = {item.path: item.content for item in dataset.items}
    faults = {
        "Missing or unreadable": [skip.path for skip in found.skipped],
        "Edited": [item.path for item in found.items if item.content != recorded[item.path]],
    }
    if problems := [f"{kind}: {shortlist(paths, 10)}" for kind, paths in faults.items() if paths]:
        raise MpcacheError(
            f"The images in {dataset.root} are not those of {data.path}. {'. '.join(problems)}. If they "
            "have moved, give their folder with --root; if they were meant to change, run "
            "`mpcache extract` again."
        )
