"""Training `fit`'s candidates from cheap to dear, for as long as there is time."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mpcache.config.jobs import ProbeConfig
from mpcache.data.dataset import Item, Skipped
from mpcache.data.skipped import refuse_skipped
from mpcache.deadline import OutOfTimeError, require_time, time_limit
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError
from mpcache.evaluation.scored import Scored
from mpcache.experiments.best_model import choosing
from mpcache.experiments.best_model.finished import Finished
from mpcache.experiments.comparable import require_validation
from mpcache.experiments.input_hashes import data_hash, hash_of
from mpcache.experiments.probe_settings import probe_config
from mpcache.experiments.serving_cost import ServingCosts
from mpcache.experiments.single_run import load_data
from mpcache.figures import TITLES, figure_text
from mpcache.heads import HEADS
from mpcache.inference.run_classifier import RunClassifier
from mpcache.inference.scoring import outputs_for
from mpcache.progress import log
from mpcache.specs import Json
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.data import TrainingData
from mpcache.training.recording import figures_of
from mpcache.training.trainer import Trainer
from mpcache.version import __version__

PREFERRED_TUNINGS = ("lora", "psrp", "ssf")
SHARE_OF_A_HEAD = 0.2  # of the time that is left, so that no slow head crowds out the tunings
PLANNED_SHARE = 0.9  # of the time that is left, since a tuning that overruns is lost
FEWEST_STEPS = 60  # a shorter tuning is not worth its time
TIMED_IMAGES = 16
NO_TIME = "It did not fit in the time limit."


class CandidateSearch:
    """`seconds_left` gives the time that remains for training and for scoring the winner."""

    def __init__(
        self,
        settings: Json,
        folder: Path,
        hardware: Hardware,
        seconds_left: Callable[[], float],
        reuses: bool,
    ) -> None:
        self.settings, self.folder, self.hardware, self.seconds_left = (
            settings,
            folder,
            hardware,
            seconds_left,
        )
        self.data = TrainingData.of_cache(Path(settings["source"]))
        require_validation(self.data)
        own = probe_config({name: value for name, value in settings.items() if name != "root"})
        choices = [getattr(own.train, name) for name in ("seed", "balance", "samples")]
        self.inputs_hash = hash_of(choices, data_hash(own), __version__)
        self.base = own
        found = (
            Finished.load(path, self.data.dataset, self.inputs_hash) for path in sorted(folder.glob("[!.]*"))
        )
        self.finished = [one for one in found if one] if reuses else []
        self.left_out: list[Json] = []
        self._costs = ServingCosts(hardware.device)
        self._test_seconds: dict[Finished, float] = {}

    def run(self, tunings: list[str]) -> Finished:
        """Try the candidates that this backbone's `tunings` allow, and return the one to ship."""
        assert self.data.cache
        layout, task = self.data.cache.layout, self.data.dataset.task
        blocks = layout.block_numbers[::-1]
        if self.finished:
            log.info("Keeping %s.", ", ".join(one.name for one in self.finished))
        if not self._is_finished(linear := self.base.with_settings(head=choosing.FALLBACK)):
            self._train(self._trainer(linear), linear.name)  # whatever the time, there has to be a model
        self._try_head(self.base, share=1)
        heads: list[Json] = [{"head": "ridge"}] if task.name in HEADS["ridge"].tasks else []
        heads += [{"blocks": block} for block in blocks]
        heads += [{"blocks": [*layout.block_numbers, layout.depth]}] if blocks else []
        for changes in heads:
            self._try_head(self.base.with_settings(**changes), SHARE_OF_A_HEAD)
        self._cross_validate()
        best, *others = [name for name in PREFERRED_TUNINGS if name in tunings][:2] or ["bias"]
        tuned: list[Json] = [
            {"tune": name, "from_block": block} for block in blocks[:1] for name in (best, *others)
        ]
        tuned += [{"tune": best, "from_block": block} for block in blocks[1:]]
        tuned += [{"tune": best, "root": self.settings.get("root")}]
        for changes in tuned:
            self._try_tuning(self.base.with_settings(**changes), may_shorten=changes is tuned[0])
        return self.leader

    @property
    def leader(self) -> Finished:
        return choosing.choose(self.finished, self.data.dataset)

    def score_test(self, candidate: Finished, seconds: float) -> bool:
        """Add the test split's figures to a candidate, and say whether there was time."""
        dataset, run = self.data.dataset, candidate.run
        if "test" in candidate.splits or not (items := dataset.split("test")):
            return True
        try:
            with time_limit(seconds):
                require_time()
                outputs = self._outputs(self._classifier(candidate), items)
        except OutOfTimeError:
            return False
        temperature = run.training["calibration"]["temperature"] if run.task.has_classes else 1.0
        targets = dataset.targets(items)
        outcomes, uncalibrated = (run.task.outcomes(outputs * factor, targets) for factor in (1, temperature))
        candidate.splits["test"] = Scored(
            task=run.task, targets=targets, outcomes=outcomes, uncalibrated=uncalibrated
        )
        run.training.update(figures_of(candidate.splits, dataset, temperature))
        candidate.save()
        return True

    def _try_head(self, config: ProbeConfig, share: float) -> None:
        if not self._is_finished(config):
            with self._attempt(config.name, share):
                self._train(self._trainer(config), config.name)

    def _try_tuning(self, config: ProbeConfig, may_shorten: bool) -> None:
        """Train it if its measured rate allows. With `may_shorten`, fewer epochs are planned if need be."""
        if self._is_finished(config):
            return
        with self._attempt(config.name, share=1):
            name, trainer = config.name, self._trainer(config, config.name)
            schedule, dataset = trainer.schedule, self.data.dataset
            needed, scoring = (
                trainer.expected_seconds(with_test=False),
                len(dataset.split("test")) * trainer.cost.scoring,
            )
            available = PLANNED_SHARE * (self.seconds_left() - max(scoring, self._reserve()))
            if needed > available:
                epochs = math.floor(schedule.epochs * available / needed)
                steps = epochs * math.ceil(len(dataset.split("train")) / schedule.batch_size)
                shorter = [one.run for one in self.finished if one.name.startswith(f"{name}-")]
                adds_little = any(epochs < 1.5 * run.training["settings"]["epochs"] for run in shorter)
                if not may_shorten or steps < FEWEST_STEPS or adds_little:
                    raise MpcacheError(
                        f"It needs about {needed + scoring:,.0f} s, which the time limit does not leave."
                    )
                name = f"{name}-{epochs}epochs"
                trainer = self._trainer(config.with_settings(epochs=epochs), name)
            self._train(trainer, name)

    def _cross_validate(self) -> None:
        doubtful = choosing.in_doubt(self.finished, self.data.dataset)
        needed = choosing.FOLDS * sum(one.run.training["seconds"]["train"] for one in doubtful)
        if not doubtful or needed > SHARE_OF_A_HEAD * self.seconds_left():
            return
        with self._attempt("Cross-validation", 2 * SHARE_OF_A_HEAD):
            for one in doubtful:
                log.info("The validation split leaves doubt, so %s is cross-validated too.", one.name)
                config = self.base.with_settings(head=one.run.head, blocks=one.run.blocks or None)
                one.cross_validated = choosing.cross_validate(config.train, self.data, self.hardware)
                one.save()

    @contextmanager
    def _attempt(self, name: str, share: float) -> Iterator[None]:
        """Give the block a share of the time. If it fails or overruns, note that and go on."""
        try:
            with time_limit(share * (self.seconds_left() - self._reserve())):
                yield
        except (MpcacheError, OutOfTimeError) as error:
            self.left_out.append({"name": name, "reason": str(error) or NO_TIME})
            log.info("%s is left out. %s", name, self.left_out[-1]["reason"])

    def _is_finished(self, config: ProbeConfig) -> bool:
        return any(one.name == config.name for one in self.finished)

    def _trainer(self, config: ProbeConfig, checkpointed_as: str | None = None) -> Trainer:
        require_time()
        if checkpointed_as is None:
            return Trainer(config.train, self.data, self.hardware)
        checkpointer = Checkpointer(self.folder / checkpointed_as, self.hardware.ranks, force=True)
        return Trainer(config.train, load_data(config, self.hardware), self.hardware, checkpointer)

    def _train(self, trainer: Trainer, name: str) -> None:
        log.info("Trying %s, with %.0f s left.", name, max(0, self.seconds_left()))
        [(run, splits)] = trainer.train(with_test=False, with_untuned=False)
        run.training["settings"]["inputs"] = self.inputs_hash
        run.training.update(self._costs.of(run))
        candidate = Finished(self.folder / name, run, splits)
        candidate.save()
        self.finished.append(candidate)
        if trainer.checkpointer:
            trainer.checkpointer.remove()
        metric = run.task.headline
        log.info(
            "%s has a validation %s of %s.",
            name,
            TITLES[metric],
            figure_text(metric, splits["val"].metrics[metric]),
        )

    def _reserve(self) -> float:
        """The seconds that scoring the present leader on the test split would take."""
        leader, dataset = self.leader, self.data.dataset
        if "test" in leader.splits or not dataset.split("test"):
            return 0.0
        if leader not in self._test_seconds:
            classifier, items = self._classifier(leader), dataset.split("val")[:TIMED_IMAGES]
            self._outputs(classifier, items[:1])  # this loads the model
            started = time.perf_counter()
            self._outputs(classifier, items)
            self._test_seconds[leader] = (
                (time.perf_counter() - started) / len(items) * len(dataset.split("test"))
            )
        return self._test_seconds[leader]

    def _classifier(self, candidate: Finished) -> RunClassifier:
        return RunClassifier(candidate.path, str(self.hardware.device), "fp32")

    def _outputs(self, classifier: RunClassifier, items: list[Item]) -> np.ndarray:
        dataset, skipped = self.data.dataset, list[Skipped]()
        dataset = replace(dataset, root=Path(self.settings.get("root", dataset.root)))
        batches = [
            outputs for _, outputs in outputs_for(classifier, self.data.cache, dataset, items, skipped)
        ]
        refuse_skipped(dataset.root, skipped, strict=True, any_left=True)
        return np.concatenate(batches)
