"""Loading the texts and the encoder for a training on text."""

from dataclasses import dataclass, replace

import numpy as np
import torch

from mpcache.backbones import checkpoints
from mpcache.config.jobs import ProbeConfig
from mpcache.data.dataset import Item
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.sources import Source
from mpcache.data.splits import HoldOut, announce_splits, assign_splits
from mpcache.devices import Hardware
from mpcache.heads.head import Head
from mpcache.heads.linear import LinearProbe
from mpcache.progress import log
from mpcache.ranks import Ranks
from mpcache.runs.run import Run
from mpcache.specs import TextSpec
from mpcache.text.dataset import TextDataset
from mpcache.text.loading import load_text_backbone
from mpcache.text.split import TextSplit
from mpcache.text.tokenising import Tokenised, truncation_warnings
from mpcache.training.data import TrainingData

LOGIT_STEP = 2  # chosen on Banking77's validation split


@dataclass(frozen=True, kw_only=True)
class TextData(TrainingData):
    dataset: TextDataset
    tokenizer: str
    texts: Tokenised
    rows: dict[str, int]  # each text's place among those, by its key
    typical_input: np.ndarray  # a text of the mean length
    summary_size: float  # the sum of the absolute values of its [CLS] state

    @property
    def trial_input(self) -> np.ndarray:
        return self.typical_input

    def head_rate(self, head: Head) -> float:
        """A step moves a logit by the rate times the size of [CLS], in which encoders differ widely."""
        if not isinstance(head, LinearProbe) or head.options["batch_norm"]:
            return head.learning_rate
        return float(f"{LOGIT_STEP / self.summary_size:.1g}")

    def open_texts(self, items: list[Item], hardware: Hardware, is_tuned: bool) -> TextSplit:
        texts = self.texts.select([self.rows[item.path] for item in items])
        return TextSplit(texts, self.dataset.targets(items), hardware, None if is_tuned else self.model)


def load_texts(source: Source, config: ProbeConfig, earlier: Run | None, ranks: Ranks) -> TextData:
    hold_out = HoldOut(fraction=config.reading.val_fraction)
    max_length = config.text.max_length
    if earlier and isinstance(earlier.backbone, TextSpec):
        max_length = max_length or earlier.backbone.preprocessing.max_length
    dataset = source.read_for_training(config.reading)
    assert isinstance(dataset, TextDataset)
    refuse_skipped(dataset, dataset.skipped, strict=config.execution.strict, any_left=True)
    report_skipped(dataset.skipped)
    items = assign_splits(dataset, hold_out).items
    announce_splits(replace(dataset, items=items), hold_out)
    backbone, tokenizer = load_text_backbone(config.backbone.backbone, max_length, dataset.columns)
    ranks.require_same(backbone.spec.weights_hash, f"weights for {backbone.spec.name}")

    texts = Tokenised(tokenizer, [dataset.texts[item.path] for item in items])
    warnings = truncation_warnings(texts.truncated, len(items), texts.max_length)
    if not warnings:
        log.info("No text was truncated: the longest has %d tokens.", texts.lengths.max())
    by_length = np.argsort(texts.lengths, stable=True)  # so that scoring pads little
    typical = texts.batch([np.abs(texts.lengths - texts.lengths.mean()).argmin()])
    return TextData(
        path=source.path,
        dataset=replace(
            dataset, items=[items[row] for row in by_length], warnings=dataset.warnings + warnings
        ),
        backbone=backbone.spec,
        shape=backbone.measure(),
        texts=texts,
        rows={item.path: row for row, item in enumerate(items)},
        embedded_backbone=checkpoints.serialise(backbone.model) if backbone.spec.needs_embedding else None,
        model=backbone,
        earlier=earlier,
        tokenizer=tokenizer,
        truncated=texts.truncated,
        typical_input=typical,
        summary_size=float(backbone(torch.from_numpy(typical)).summary.abs().sum()),
    )
