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
from mpcache.data.dataset import Item, TextDataset
from mpcache.data.sources import Source
from mpcache.data.splits import HoldOut, announce_splits, assign_splits
from mpcache.data.tokenising import Tokenised, truncation_warnings
from mpcache.features import Batch, Features, Labelled
from mpcache.heads.head import Head
from mpcache.heads.linear import LinearProbe
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware, computing_in, upload
from mpcache.runtime.progress import log, progress
from mpcache.runtime.ranks import Ranks
from mpcache.specs import TextSpec
from mpcache.training.data import TrainingData

BATCHES_SORTED_TOGETHER = 20  # with more, the same texts would share a batch in every epoch
BATCH_ON_CPU = 32
BATCH_ON_GPU = 256  # for scoring
LOGIT_STEP = 2  # chosen on Banking77's validation split


class TextSplit:
    """Gives the Features of a `frozen` backbone or, without one, the token ids and their mask."""

    noun = "texts"

    def __init__(
        self, texts: Tokenised, targets: np.ndarray, hardware: Hardware, frozen: nn.Module | None
    ) -> None:
        self.texts = texts
        self.device = hardware.device
        self.ranks = hardware.ranks
        self.targets = torch.from_numpy(targets).to(self.device)
        self._frozen = frozen and frozen.to(self.device)

    def __len__(self) -> int:
        return len(self.targets)

    def summaries(self, views: bool = False) -> Labelled:
        return Labelled(self._summaries, self.targets)

    def shuffled(self, batch_size: int, kept_tokens: int, random: np.random.Generator) -> Iterator[Batch]:
        order = np.resize(random.permutation(len(self)), -(-len(self) // batch_size) * batch_size)
        pools = np.arange(len(order)) // (BATCHES_SORTED_TOGETHER * batch_size)
        order = order[np.lexsort((self.texts.lengths[order], pools))]
        for rows in random.permutation(order.reshape(-1, batch_size)):
            yield self._batch(rows[self.ranks.rank :: self.ranks.count])

    def in_order(self, whole: bool = False) -> Iterator[Batch]:
        return map(self._batch, self._in_parts(whole))

    def _in_parts(self, whole: bool) -> list[np.ndarray]:
        own = self.ranks.share(len(self), whole)
        size = BATCH_ON_CPU if self.device.type == "cpu" else BATCH_ON_GPU
        return [own[start : start + size] for start in range(0, len(own), size)]

    def _batch(self, rows: np.ndarray) -> Batch:
        positions = upload(np.ascontiguousarray(rows), self.device)
        if self._frozen is None:
            return Batch(self._inputs(rows), self.targets[positions])
        summary = self._summaries[positions]  # text has no augmentation, so one pass serves every epoch
        return Batch(Features(summary, summary[:, :0, None]), self.targets[positions])

    def _inputs(self, rows: np.ndarray) -> Tensor:
        return upload(self.texts.batch(rows), self.device)

    @cached_property
    @torch.no_grad()
    def _summaries(self) -> Tensor:
        assert self._frozen
        own = []
        count = len(self.ranks.share(len(self)))
        with progress("Encoding", count, self.noun) as advance, computing_in("fp32", self.device):
            for rows in self._in_parts(whole=False):
                own.append(self._frozen(self._inputs(rows)).summary.cpu().numpy())
                advance(len(rows))
        return torch.from_numpy(self.ranks.joined(own)).to(self.device)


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
