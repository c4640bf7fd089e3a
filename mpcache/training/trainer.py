"""The Trainer: one candidate in, one Run out.

It fits on the training split, makes every choice on validation, refits if asked, calibrates, and only then
opens the test split. A Method says what is fitted. It calls the Fitter, which searches over rates, and that
calls the Loop, which takes the steps.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.config.training import CACHED, LIVE, HeadOptions, TrainConfig
from mpcache.data.dataset import Item
from mpcache.data.images.workers import Decoders
from mpcache.errors import DivergedError, MpcacheError, is_out_of_memory
from mpcache.features import Labelled
from mpcache.heads.objectives import OBJECTIVES, Objective
from mpcache.metrics.novelty import fit_novelty
from mpcache.runs.run import Run
from mpcache.runtime.devices import Hardware, training_precision
from mpcache.runtime.display import short_name
from mpcache.runtime.progress import log
from mpcache.specs import Json, to_json
from mpcache.training.cached_split import CachedSplit, cached_inputs
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.data import TrainingData
from mpcache.training.dry_run import LESS_MEMORY, Cost
from mpcache.training.fitting import Fitter, Listener
from mpcache.training.methods import Method, make_run
from mpcache.training.network import Network
from mpcache.training.schedule import EPOCHS, EPOCHS_FROM_A_BLOCK, Schedule
from mpcache.training.scoring import Fitted, Split, calibrate_and_score, compute_outputs


class Search(NamedTuple):
    """The model that was fitted on the training split, with its choices made."""

    fitted: Fitted
    objective: Objective
    validation_targets: Tensor | None
    is_streamed: bool  # whether the training tokens were streamed from disk
    summaries: list[Labelled]  # a frozen backbone's, of the training and any validation images


class Trainer:
    """Building it checks that the settings suit the data. A `checkpointer` saves each epoch."""

    def __init__(
        self,
        config: TrainConfig,
        data: TrainingData,
        hardware: Hardware,
        checkpointer: Checkpointer | None = None,
        listener: Listener | None = None,
    ) -> None:
        self.data = data.with_blocks(config.blocks) if config.blocks else data
        self.hardware = hardware
        self.checkpointer = checkpointer
        self.listener = listener
        self.method: Method
        if config.tune:
            from mpcache.training.tuned_network import TunedNetwork  # training from a cache does without timm

            self.method = TunedNetwork(config, self.data, hardware)
        else:
            self.method = Method(config, self.data, self.data.new_head(config))
        self.config = self.method.config  # a tuning has filled in its own default rates
        self.precision = training_precision(config.precision, hardware.device, config.mode == CACHED)
        cache = data.cache if config.mode == CACHED else None
        self._inputs = cached_inputs(cache, self.data.blocks, config.cached_block) if cache else None
        self.schedule = self._schedule()
        self._decoders = Decoders(hardware.workers, hardware.is_accelerated)
        if config.balance and not data.dataset.task.has_classes:
            raise MpcacheError(f"--balance is for classes, and {data.path} has regression targets.")
        if self.schedule.candidates > 1 and not data.dataset.split("val"):
            remedy = "Give one --lr and one --weight-decay."
            raise MpcacheError(f"{data.path} has no validation split to choose a rate on. {remedy}")

    def train(self, with_test: bool = True, with_baseline: bool = False) -> Run:
        """Make the whole run. For a tuning, `with_baseline` also trains its head on the cache."""
        with self._decoders, self._resumable():
            if seconds := self.expected_seconds(with_test):
                duration = timedelta(seconds=round(seconds))
                speed = 1 / self.cost.training
                log.info("Estimated time: %s, at %.1f %s a second.", duration, speed, self.data.dataset.noun)
            baseline = self._train_baseline() if with_baseline and self.config.tune else None
            if self.config.refit is None and self._gains_by_refit():
                self.config = self.method.config = replace(self.config, refit=True)
            fitted = self._refit() if self.config.refit else self._search.fitted
            run = self._scored_run(fitted, with_test)
            run.novelty = self._novelty(fitted)
        run.assess(self.data.dataset, self.data.earlier.trained_on if self.data.earlier else None)
        run.record.cached = baseline
        run.record.pruning = self.method.pruning(fitted)
        return run

    def trial(self, with_test: bool = False) -> Run:
        """Make only as much of a run on a cache as is needed to judge it. `train` can go on from there."""
        return self._scored_run(self._search.fitted, with_test)

    def refit_trial(self, searched: Run) -> Run:
        """A trial that learns from both splits, with the choices of a finished run."""
        self.continue_from(searched)
        self.method.prepare(self.schedule, self.precision)
        return self._scored_run(self._refit(), with_test=False)

    def continue_from(self, searched: Run) -> None:
        """Take a finished run of the same settings for the search, so that only the refit is trained."""
        if searched.validation_outputs is None:
            return
        dataset = self.data.dataset
        device = self.hardware.device
        record = searched.record
        outputs = torch.from_numpy(searched.validation_outputs).to(device)
        fitted = Fitted(
            model=None, seconds=record.training_seconds, validation_outputs=outputs, choices=record.choices
        )
        train, val = (
            torch.from_numpy(dataset.targets(dataset.split(s))).to(device) for s in ("train", "val")
        )
        objective = OBJECTIVES[dataset.task](train, len(dataset.classes), self.config.balance)
        self._search = Search(fitted, objective, val, record.settings["streamed"], [])
        self.method.is_searched = True
        if not self.config.tune:
            self.data.shared(("novelty",), lambda: searched.novelty)

    def note_choice(self, choices: Json, seconds: float) -> None:
        """Record that this trainer's search was chosen from several, which took these seconds in all."""
        fitted = replace(self._search.fitted, choices=self._search.fitted.choices | choices, seconds=seconds)
        self._search = self._search._replace(fitted=fitted)

    @cached_property
    def cost(self) -> Cost:
        return self.method.prepare(self.schedule, self.precision)

    def expected_seconds(self, with_test: bool) -> float:
        return self.method.expected_seconds(self.schedule, self.cost, with_test)

    @cached_property
    def _search(self) -> Search:
        """Fit on the training split, and make every choice on validation."""
        dataset = self.data.dataset
        training = self._open(dataset.split("train"))
        objective = OBJECTIVES[dataset.task](training.targets, len(dataset.classes), self.config.balance)
        if earlier := self.data.earlier:
            objective.adopt_units(earlier.serving)
        items = dataset.split("val")
        validation = self._open(items) if items else None
        fitted = self.method.fit(self._fitter(objective, training, validation, {}))
        summaries = [split.summaries() for split in (training, validation) if split and not self.config.tune]
        targets = validation.targets if validation else None
        return Search(fitted, objective, targets, training.is_streamed, summaries)

    def _gains_by_refit(self) -> bool:
        """Holding out whole subjects costs accuracy, unless none is lacking. A tuning would take too long."""
        if self.config.runs_backbone or not self.data.holds_out_subjects:
            return False
        return self.trial().record.metrics["val"][self.data.dataset.task.headline] != 1

    def _refit(self) -> Fitted:
        """The new model keeps the search's validation outputs, since it has trained on those images."""
        searched = self._search.fitted
        if self._search.validation_targets is None:
            return searched
        log.info("Refitting on the training and validation images, with the same choices.")
        both_splits = self._open(self.data.training_items(with_validation=True))
        self._search.objective.trained_on = both_splits.targets
        try:
            again = self.method.fit(self._fitter(self._search.objective, both_splits, None, searched.choices))
        except DivergedError:  # as a plain error, it leaves the saved search in place
            raise MpcacheError(
                "The refit diverged. The same command with --no-refit keeps the model of the search."
            ) from None
        return replace(
            searched, model=again.model, history=again.history, seconds=searched.seconds + again.seconds
        )

    def _scored_run(self, fitted: Fitted, with_test: bool) -> Run:
        dataset = self.data.dataset
        search = self._search
        items = dataset.split("test") if with_test else []
        test = self._open(items) if items else None
        serving, splits = calibrate_and_score(
            dataset.task, fitted, search.objective, search.validation_targets, test
        )
        machine = {
            "device": str(self.hardware.device),
            "ranks": self.hardware.ranks.count,
            "streamed": search.is_streamed,
        }
        settings = {"source": str(self.data.path)} | self._settings() | machine
        run = make_run(fitted, self.method, settings, serving)
        run.set_outcomes(splits, dataset)
        return run

    def _novelty(self, fitted: Fitted) -> dict[str, np.ndarray]:
        """Heads on the same features share one score. A tuning's comes from a sample of each split."""
        if not self.config.tune:
            return self.data.shared(("novelty",), lambda: fit_novelty(*self._search.summaries))
        summariser = Network(fitted.model.backbone, lambda features: features.summary)
        summaries = []
        for items in filter(None, map(self.data.dataset.split, ("train", "val"))):
            rows = random.Random(0).sample(range(len(items)), min(len(items), self.data.novelty_sample))
            split = self._open([items[row] for row in sorted(rows)])
            summaries.append(Labelled(compute_outputs([summariser], split)[0], split.targets))
        return fit_novelty(*summaries)

    def _fitter(
        self, objective: Objective, training: Split, validation: Split | None, chosen: Json
    ) -> Fitter:
        config = self.config
        name = short_name(config.head, config.tune, self.data.blocks, config.tuning.from_block)
        labels = {"model": name, "seed": config.seed}
        listener = self.listener
        return Fitter(
            task=self.data.dataset.task,
            training=training,
            validation=validation,
            objective=objective,
            schedule=self.schedule,
            seed=config.seed,
            precision=self.precision,
            runs_backbone=config.runs_backbone,
            watches=config.mode == LIVE,
            listener=(lambda epoch: listener(labels | epoch)) if listener else None,
            checkpointer=self.checkpointer,
            chosen=chosen,
        )

    def _open(self, items: list[Item]) -> Split:
        if self.config.reads_text:
            return self.data.open_texts(items, self.hardware, is_tuned=bool(self.config.tune))
        if self.config.mode == LIVE:
            from mpcache.training.live_split import LiveSplit  # its augmentation imports timm

            batch = self.schedule.images_in_a_pass(self.hardware.ranks.count)
            return LiveSplit(self.data, items, self.config, self.hardware, self._decoders, batch)
        cache = self.data.cache
        assert cache
        return CachedSplit(
            cache,
            items,
            self.hardware.device,
            self.hardware.ranks,
            with_tokens=self.config.runs_backbone or self.method.head.reads_tokens,
            inputs=self._inputs,
            views=cache.catalog.views.count if items[0].split == "train" else 0,
            max_bytes=self.hardware.max_bytes,
        )

    def _schedule(self) -> Schedule:
        config = self.config
        ranks = self.hardware.ranks.count
        tokens = (self._inputs or self.data.shape).tokens
        multiple = ranks * (2 if config.augmentation.mixes else 1)  # mixup and CutMix take images in pairs
        epochs = EPOCHS_FROM_A_BLOCK if config.tuning.from_block else EPOCHS
        images = len(self.data.dataset.split("train"))
        schedule = Schedule.of(config.optimisation, images, tokens, multiple, epochs)
        samples_tokens = self.data.dataset.task.can_sample_tokens or config.optimisation.train_tokens
        if config.mode == LIVE or not samples_tokens:
            schedule = replace(schedule, train_tokens=tokens)
        has_batch_norm = any(isinstance(layer, nn.BatchNorm1d) for layer in self.method.head.modules())
        if schedule.batch_size < ranks * config.optimisation.accumulate * (2 if has_batch_norm else 1):
            raise MpcacheError(
                f"A batch of {schedule.batch_size} is too small: each pass of each rank needs "
                f"{'two images, for the BatchNorm in the head' if has_batch_norm else 'an image'}. "
                "Use a larger --batch-size or a smaller --accumulate."
            )
        return schedule

    def _settings(self) -> Json:
        config = self.config
        settings = {
            "seed": config.seed,
            "precision": self.precision,
            "balance": config.balance,
            "refit": bool(config.refit),
        }
        if self.data.blocks:
            settings["blocks"] = list(self.data.blocks)
        if config.tuning.from_block:
            settings["from_block"] = config.tuning.from_block
        settings |= self.schedule.as_settings()
        if config.mode == LIVE and not config.reads_text:
            settings |= to_json(config.augmentation)
        return settings

    def _train_baseline(self) -> Json | None:
        """What the same head reaches on the cache with default settings, to show what the tuning gains."""
        cache = self.data.cache
        head = self.method.head
        if not cache or not self.data.dataset.split("val"):
            return None
        if cache.layout.summary_only and head.reads_tokens:
            return None
        kept = {name: getattr(self.config, name) for name in ("head", "seed", "balance", "mix", "precision")}
        config = TrainConfig(mode=CACHED, head_options=HeadOptions.build(head.options), **kept)
        log.info("First training %s on the cache, to show what the tuning gains.", config.head)
        record = Trainer(config, self.data, self.hardware).trial().record
        headline = self.data.dataset.task.headline
        log.info("On the cache, %s has val_%s %.4g.", config.head, headline, record.metrics["val"][headline])
        return {"metrics": record.metrics, "seconds": record.training_seconds}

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
        config = self.config
        dataset = self.data.dataset
        seen = [(item.content, item.label, item.split) for item in dataset.items if item.split != "test"]
        start = None
        if earlier := self.data.earlier:
            start = _short_hash(b"".join(values.tobytes() for _, values in sorted(earlier.weights.items())))
        return self._settings() | {
            "refit": None,  # it only adds a stage
            "accumulate": None,  # it is the remedy for a training that ran out of memory
            "head": config.head,
            "head_options": self.method.head.options,
            "init_std": config.init_std,
            "tuning": config.tune,
            "tuning_options": self.method.tuning_options,
            "init": start,
            "backbone": self.data.backbone.fingerprint(),
            "data": _short_hash(repr((seen, dataset.classes)).encode()),
        }


def _short_hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
