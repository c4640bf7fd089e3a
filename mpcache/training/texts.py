"""Training on text: loading the texts and the encoder, and batching texts of similar length."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.backbones import checkpoints
from mpcache.backbones.text_encoder import load_text_backbone
from mpcache.config.jobs import ProbeConfig
from mpcache.data.checks import refuse_skipped, report_skipped
from mpcache.data.dataset import Dataset, Item, TextDataset
from mpcache.data.sources import Source
from mpcache.data.splits import HoldOut, announce_dataset, announce_splits, assign_splits
from mpcache.data.tokenising import Tokenised, truncation_warnings
from mpcache.features import Batch, Features, Labelled
from mpcache.heads.head import Head
from mpcache.heads.linear import LinearProbe
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware, computing_in, upload
from mpcache.runtime.progress import log
from mpcache.runtime.ranks import Ranks
from mpcache.specs import TextSpec
from mpcache.training.data import TrainingData
from mpcache.training.scoring import Split

BATCHES_SORTED_TOGETHER = 20  # with more, the same texts would share a batch in every epoch
CPU_SCORING_BATCH = 32
GPU_SCORING_BATCH = 256
LOGIT_STEP = 2  # chosen on Banking77's validation split


class TextSplit(Split):
    """Gives the Features of a `frozen` backbone or, without one, the token ids and their mask."""

    noun = "texts"

    def __init__(
        self,
        dataset: Dataset,
        items: list[Item],
        texts: Tokenised,
        hardware: Hardware,
        frozen: nn.Module | None,
    ) -> None:
        super().__init__(dataset, items, hardware.device, hardware.ranks)
        self.texts = texts
        self.scoring_batch = CPU_SCORING_BATCH if self.device.type == "cpu" else GPU_SCORING_BATCH
        self._frozen = None if frozen is None else frozen.to(self.device)

    def summaries(self, views: bool = False) -> Labelled:
        return Labelled(self._summaries, self.targets)

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        order = self._padded(random.permutation(len(self)), batch_size)
        pools = np.arange(len(order)) // (BATCHES_SORTED_TOGETHER * batch_size)
        order = order[np.lexsort((self.texts.lengths[order], pools))]
        for rows in random.permutation(order.reshape(-1, batch_size)):
            yield self._batch(rows[self.ranks.rank :: self.ranks.count])

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        return map(self._batch, self.rank_batches(self.scoring_batch, whole))

    def _batch(self, rows: np.ndarray) -> Batch:
        positions = self._upload(rows)
        if self._frozen is None:
            return Batch(self._inputs(rows), self.targets[positions])
        summary = self._summaries[positions]  # text has no augmentation, so one pass serves every epoch
        return Batch(Features.of_summary(summary), self.targets[positions])

    def _inputs(self, rows: np.ndarray) -> Tensor:
        return upload(self.texts.batch(rows), self.device)

    @cached_property
    @torch.no_grad()
    def _summaries(self) -> Tensor:
        assert self._frozen
        inputs = map(self._inputs, self.rank_batches(self.scoring_batch))
        with computing_in("fp32", self.device):
            return self._gather_summaries(map(self._frozen, inputs))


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

    def head_lr(self, head: Head) -> float:
        """A step moves a logit by the rate times the size of [CLS], in which encoders differ widely."""
        if not isinstance(head, LinearProbe) or head.options["batch_norm"]:
            return head.learning_rate
        return float(f"{LOGIT_STEP / self.summary_size:.1g}")

    def open_texts(self, items: list[Item], hardware: Hardware, is_tuned: bool) -> TextSplit:
        texts = self.texts.select([self.rows[item.path] for item in items])
        return TextSplit(self.dataset, items, texts, hardware, None if is_tuned else self.model)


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
    announce_dataset(dataset)
    announce_splits(replace(dataset, items=items), hold_out)
    backbone, tokenizer = load_text_backbone(config.backbone.backbone, max_length, dataset.columns)
    ranks.require_same(backbone.spec.weights_hash, f"weights for {backbone.spec.name}")

    texts = Tokenised(tokenizer, [dataset.texts[item.path] for item in items])
    warnings = truncation_warnings(texts.truncated, len(items), texts.max_length)
    if not warnings:
        log.info("No text was truncated: the longest has %d tokens.", texts.lengths.max())
    by_length = [items[row] for row in np.argsort(texts.lengths, stable=True)]  # so that scoring pads little
    typical = texts.batch([np.abs(texts.lengths - texts.lengths.mean()).argmin()])
    return TextData(
        path=source.path,
        dataset=replace(dataset, items=by_length, warnings=dataset.warnings + warnings),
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
