"""The Trainer: a TrainConfig and TrainingData in, runs in memory out.

It fits on the training split, makes every choice on validation, refits if asked, calibrates, and only then
opens the test split. FrozenHeads or TunedNetwork says what is fitted. They call the Fitter, which searches
over rates, and it calls the Loop, which takes the steps.
"""

import hashlib
import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from mpcache.config.training import CACHED, LIVE, HeadOptions, TrainConfig
from mpcache.data.dataset import Item
from mpcache.data.workers import Decoders
from mpcache.devices import Hardware, training_precision
from mpcache.errors import DivergedError, MpcacheError, is_out_of_memory
from mpcache.evaluation.novelty import fit_novelty
from mpcache.figures import short_name
from mpcache.heads.head import Labelled
from mpcache.heads.objectives import OBJECTIVES, Objective
from mpcache.listening import labelled, listening
from mpcache.progress import log
from mpcache.specs import Json, to_json
from mpcache.training.cached_inputs import cached_inputs
from mpcache.training.cached_split import CachedSplit
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.data import TrainingData
from mpcache.training.dry_run import LESS_MEMORY, Cost
from mpcache.training.fitting import Fitted, Fitter
from mpcache.training.frozen_heads import FrozenHeads
from mpcache.training.network import Network, SummaryOf
from mpcache.training.recording import TrainingResult, TuningFacts, record
from mpcache.training.results import ScoredModel, calibrate_and_score
from mpcache.training.schedule import EPOCHS, EPOCHS_FROM_A_BLOCK, Schedule
from mpcache.training.scoring import outputs_of
from mpcache.training.splits import Split

if TYPE_CHECKING:
    from mpcache.training.tuned_network import TunedNetwork


class Search(NamedTuple):
    """The models that were fitted on the training split, with their choices made."""

    fitted: list[Fitted]
    objective: Objective
    validation_targets: Tensor | None
    is_streamed: bool  # whether the training tokens were streamed from disk
    summaries: list[Labelled]  # a frozen backbone's, of the training and any validation images

    def validation_loss(self) -> float:
        """The calibrated loss of the only model."""
        [fitted] = self.fitted
        assert fitted.validation_outputs is not None
        assert self.validation_targets is not None
        return self.objective.calibrate(fitted.validation_outputs, self.validation_targets).loss


class Trainer:
    """Trains the config's head or, for a comparison, several `heads` with several `seeds`.

    Building it checks that they suit the data. A slow training saves each epoch with a `checkpointer`.
    """

    def __init__(
        self,
        config: TrainConfig,
        data: TrainingData,
        hardware: Hardware,
        checkpointer: Checkpointer | None = None,
        heads: Sequence[str] = (),
        seeds: Sequence[int] = (),
    ) -> None:
        self.method: FrozenHeads | TunedNetwork
        data = data.with_blocks(config.blocks) if config.blocks else data
        if config.tune:
            from mpcache.training import tuned_network  # training from a cache does without timm

            self.method = tuned_network.TunedNetwork(config, data, hardware)
        else:
            self.method = FrozenHeads(config, data, heads or [config.head], seeds or [config.seed])
        self.config = self.method.config  # a tuning has filled in its own default rates
        self.data, self.hardware, self.checkpointer = data, hardware, checkpointer
        self.precision = training_precision(config.precision, hardware.device, config.mode)
        cache = data.cache if config.mode == CACHED else None
        self._inputs = cached_inputs(cache, data.blocks, config.cached_block) if cache else None
        self.schedule = self._schedule()
        self._decoders = Decoders(hardware.workers, hardware.is_accelerated)
        if config.balance and not data.dataset.task.has_classes:
            raise MpcacheError(f"--balance is for classes, and {data.path} has regression targets.")
        if self.schedule.candidates > 1 and not data.dataset.split("val"):
            raise MpcacheError(
                f"{data.path} has no validation split to choose a rate on. "
                "Give one --lr and one --weight-decay."
            )

    def train(
        self, with_test: bool = True, with_untuned: bool = True, searched: Search | None = None
    ) -> list[TrainingResult]:
        """One result for each head and seed. A caller that has run `search` passes its outcome."""
        method, tuning = self.method, TuningFacts({})
        with self._decoders, self._resumable():
            if not isinstance(method, FrozenHeads):
                duration = timedelta(seconds=round(self.expected_seconds(with_test)))
                log.info(
                    "Estimated time: %s, at %.1f %s a second.",
                    duration,
                    1 / self.cost.training,
                    self.data.dataset.noun,
                )
                tuning = TuningFacts(method.tuning_options, self._train_untuned() if with_untuned else None)
            searched = searched or self.search()
            models = self._refit_and_score(searched, with_test)
            novelty = fit_novelty(*(searched.summaries or self._tuned_summaries(models[0].fitted.model)))
        if not isinstance(method, FrozenHeads):
            tuning = tuning._replace(pruning=method.pruning(models[0].fitted))
        machine = {
            "device": str(self.hardware.device),
            "ranks": self.hardware.ranks.count,
            "streamed": searched.is_streamed,
        }
        settings = {"source": str(self.data.path)} | self._settings() | machine
        return [
            record(model, replace(self.config, head=head, seed=seed), self.data, settings, tuning, novelty)
            for (head, seed), model in zip(method.rows, models, strict=True)
        ]

    @cached_property
    def cost(self) -> Cost:
        """A tuning's seconds for each image. The trial pass also refuses what cannot train."""
        assert not isinstance(self.method, FrozenHeads)
        return self.method.prepare(self.schedule, self.precision)

    def expected_seconds(self, with_test: bool) -> float:
        """How long a tuning will take."""
        assert not isinstance(self.method, FrozenHeads)
        return self.method.expected_seconds(self.schedule, self.cost, with_test)

    def search(self) -> Search:
        """Fit on the training split, and make every choice on validation."""
        dataset, earlier = self.data.dataset, self.data.earlier
        training = self._open(dataset.split("train"))
        objective = OBJECTIVES[dataset.task](training.targets, len(dataset.classes), self.config.balance)
        if earlier:
            objective.adopt_units(earlier.scale, earlier.shift)
        validation = self._open(items) if (items := dataset.split("val")) else None
        fitted = self.method.fit(self._fitter(objective, training, validation, {}))
        is_streamed = isinstance(training, CachedSplit) and training.is_streamed
        summaries = [split.summaries() for split in (training, validation) if split and not self.config.tune]
        return Search(fitted, objective, validation.targets if validation else None, is_streamed, summaries)

    def _tuned_summaries(self, network: Network) -> list[Labelled]:
        """The summaries of some training and any validation images, from the backbone as it was tuned."""
        assert not isinstance(self.method, FrozenHeads)
        found = []
        for items in filter(None, map(self.data.dataset.split, ("train", "val"))):
            rows = random.Random(0).sample(range(len(items)), min(len(items), self.method.novelty_sample))
            split = self._open([items[row] for row in sorted(rows)])
            found.append(Labelled(outputs_of([SummaryOf(network)], split)[0], split.targets))
        return found

    def _refit_and_score(self, searched: Search, with_test: bool) -> list[ScoredModel]:
        fitted, objective, validation_targets, *_ = searched
        dataset = self.data.dataset
        if self.config.refit and validation_targets is not None:
            log.info("Refitting on the training and validation images, with the same choices.")
            [first] = fitted
            both_splits = self._open(self.data.training_items(with_validation=True))
            fitted = [self._refit(self._fitter(objective, both_splits, None, first.choices), first)]
            del both_splits  # the next split needs its memory on the device
        test = self._open(items) if with_test and (items := dataset.split("test")) else None
        return calibrate_and_score(dataset.task, fitted, objective, validation_targets, test)

    def _fitter(
        self, objective: Objective, training: Split, validation: Split | None, chosen: Json
    ) -> Fitter:
        config = self.config
        name = short_name(config.head, config.tune, self.data.blocks, config.tuning.from_block)
        return Fitter(
            task=self.data.dataset.task,
            training=training,
            validation=validation,
            objective=objective,
            schedule=self.schedule,
            seed=self.config.seed,
            precision=self.precision,
            runs_backbone=self.config.runs_backbone,
            watches=self.config.mode == LIVE,
            listener=labelled(model=name, seed=config.seed),
            checkpointer=self.checkpointer,
            chosen=chosen,
        )

    def _refit(self, fitter: Fitter, searched: Fitted) -> Fitted:
        """The new model keeps the search's validation outputs, since it has trained on those images."""
        try:
            [again] = self.method.fit(fitter)
        except DivergedError:  # as a plain error, it leaves the saved search in place
            raise MpcacheError(
                "The refit diverged. The same command with --no-refit keeps the model of the search."
            ) from None
        return replace(
            searched, model=again.model, history=again.history, seconds=searched.seconds + again.seconds
        )

    def _open(self, items: list[Item]) -> Split:
        device, ranks, cache = self.hardware.device, self.hardware.ranks, self.data.cache
        if self.config.reads_text:
            return self.data.open_texts(items, self.hardware, is_tuned=bool(self.config.tune))
        if self.config.mode == LIVE:
            from mpcache.training.live_split import LiveSplit  # its augmentation imports timm

            batch = self.schedule.images_in_a_pass(ranks.count)
            return LiveSplit(self.data, items, self.config, self.hardware, self._decoders, batch)
        assert cache
        heads = self.method.heads.values()
        with_tokens = self.config.runs_backbone or any(head.reads_tokens for head in heads)
        views = cache.catalog.views.count if items[0].split == "train" else 0
        return CachedSplit(
            cache,
            items,
            device,
            ranks,
            with_tokens=with_tokens,
            inputs=self._inputs,
            views=views,
            max_bytes=self.hardware.max_bytes,
        )

    def _schedule(self) -> Schedule:
        config, ranks = self.config, self.hardware.ranks.count
        tokens = (self._inputs or self.data.shape).tokens
        multiple = ranks * (2 if config.augmentation.mixes else 1)  # mixup and CutMix take images in pairs
        epochs = EPOCHS_FROM_A_BLOCK if config.tuning.from_block else EPOCHS
        schedule = Schedule.of(
            config.optimisation, len(self.data.dataset.split("train")), tokens, multiple, epochs
        )
        samples_tokens = self.data.dataset.task.can_sample_tokens or config.optimisation.train_tokens
        if config.mode == LIVE or not samples_tokens:
            schedule = replace(schedule, train_tokens=tokens)
        modules = (module for head in self.method.heads.values() for module in head.modules())
        has_batch_norm = any(isinstance(module, torch.nn.BatchNorm1d) for module in modules)
        if schedule.batch_size < ranks * config.optimisation.accumulate * (2 if has_batch_norm else 1):
            raise MpcacheError(
                f"A batch of {schedule.batch_size} is too small: each pass of each rank needs "
                f"{'two images, for the BatchNorm in the head' if has_batch_norm else 'an image'}. "
                "Use a larger --batch-size or a smaller --accumulate."
            )
        return schedule

    def _settings(self) -> Json:
        config = self.config
        own = {
            "seed": config.seed,
            "precision": self.precision,
            "balance": config.balance,
            "refit": config.refit,
            **({"blocks": list(self.data.blocks)} if self.data.blocks else {}),
            **({"from_block": config.tuning.from_block} if config.tuning.from_block else {}),
        }
        return (
            own
            | self.schedule.as_settings()
            | (to_json(config.augmentation) if config.mode == LIVE and not config.reads_text else {})
        )

    def _train_untuned(self) -> Json | None:
        """What the same head reaches on the cache with default settings, to show what the tuning gains."""
        cache, head = self.data.cache, self.method.heads[self.config.head]
        if (
            not cache
            or (cache.layout.summary_only and head.reads_tokens)
            or not self.data.dataset.split("val")
        ):
            return None
        kept = {name: getattr(self.config, name) for name in ("head", "seed", "balance", "mix", "precision")}
        config = TrainConfig(mode=CACHED, head_options=HeadOptions.build(head.options), **kept)
        log.info("First training %s on the cache, to show what the tuning gains.", config.head)
        with listening(None):
            [(run, _)] = Trainer(config, self.data, self.hardware).train(with_test=False)
        metrics, headline = run.training["metrics"], run.task.headline
        log.info("On the cache, %s has val_%s %.4g.", config.head, headline, metrics["val"][headline])
        return {"metrics": metrics, "seconds": run.training["seconds"]["train"]}

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        """Resume from the checkpointer's epochs, if they belong to this very training."""
        if not self.checkpointer:
            yield
            return
        self.checkpointer.claim(self._identity())
        try:
            yield
        except DivergedError:
            self.checkpointer.remove()
            raise
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise MpcacheError(f"Out of memory on {self.hardware.device}. {LESS_MEMORY}") from None

    def _identity(self) -> Json:
        """All that decides the trained weights. The test split has no part in them."""
        config, dataset, earlier = self.config, self.data.dataset, self.data.earlier
        seen = [(item.content, item.label, item.split) for item in dataset.items if item.split != "test"]
        return self._settings() | {
            "refit": None,  # it only adds a stage
            "accumulate": None,  # it is the remedy for a training that ran out of memory
            "head": config.head,
            "head_options": self.method.heads[config.head].options,
            "init_std": config.init_std,
            "tuning": config.tune,
            "tuning_options": None if isinstance(self.method, FrozenHeads) else self.method.tuning_options,
            "init": earlier
            and _short_hash(b"".join(values.tobytes() for _, values in sorted(earlier.weights.items()))),
            "backbone": self.data.backbone.fingerprint(),
            "data": _short_hash(repr((seen, dataset.classes)).encode()),
        }


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
