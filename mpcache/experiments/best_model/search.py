"""Training `fit`'s candidates from the quickest to the slowest, for as long as there is time."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from mpcache.config.jobs import ProbeConfig
from mpcache.deadline import OutOfTimeError, require_time, time_limit
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError
from mpcache.experiments.best_model import candidates, choosing
from mpcache.experiments.best_model.finished import Finished, finished_in
from mpcache.experiments.best_model.testing import Tester
from mpcache.experiments.comparable import require_validation
from mpcache.experiments.input_hashes import data_hash, hash_of
from mpcache.experiments.probe_settings import probe_config
from mpcache.experiments.serving_cost import ServingCosts
from mpcache.experiments.single_run import load_data
from mpcache.figures import TITLES, figure_text
from mpcache.listening import listening
from mpcache.progress import log
from mpcache.ranks import Ranks
from mpcache.specs import Json
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.data import TrainingData
from mpcache.training.trainer import Trainer
from mpcache.version import __version__

SHARE_OF_A_HEAD = 0.2  # of the time that is left, so that no slow head crowds out the tunings
PLANNED_SHARE = 0.9  # of the time that is left, since a tuning that overruns is lost
FEWEST_STEPS = 60  # a shorter tuning is not worth its time
WORTH_ANOTHER_TRY = 1.5  # times the epochs of a shortened tuning that has finished
NO_TIME = "It did not fit in the time limit."


class CandidateSearch:
    """`settings` are those of `probe`. `seconds_left` is the time for training and the winner's test."""

    def __init__(self, settings: Json, folder: Path, seconds_left: Callable[[], float]) -> None:
        self.folder, self.seconds_left, self.root = folder, seconds_left, settings.get("root")
        self.base = base = probe_config({name: value for name, value in settings.items() if name != "root"})
        self.hardware = Hardware.of(base.execution, Ranks())
        self.data = data = TrainingData.of_cache(base.source)
        require_validation(data)
        dataset = replace(data.dataset, root=Path(self.root)) if self.root else data.dataset
        self.tester = Tester(data.cache, dataset, self.hardware.device)
        choices = (base.train.seed, base.train.balance, base.train.samples)
        self.inputs_hash = hash_of(choices, dataset.classes, data_hash(base), __version__)
        self.finished = finished_in(folder, dataset, None if base.execution.force else self.inputs_hash)
        self.left_out: list[Json] = []
        self._costs = ServingCosts(self.hardware.device)

    def run(self, supported_tunings: list[str]) -> Finished:
        """Try the candidates, and return the one to ship."""
        assert self.data.cache
        layout = self.data.cache.layout
        if self.finished:
            log.info("Keeping %s.", ", ".join(one.name for one in self.finished))
        if not self._is_finished(choosing.FALLBACK):  # whatever the time, there has to be a model
            self._train(self._trainer(self.base.with_settings(head=choosing.FALLBACK)), choosing.FALLBACK)
        self._try_head(self.base, share=1)
        for changes in candidates.other_heads(layout, self.data.dataset.task):
            self._try_head(self.base.with_settings(**changes), SHARE_OF_A_HEAD)
        self._cross_validate()
        for number, changes in enumerate(candidates.tunings(layout, supported_tunings)):
            root = None if changes["from_block"] else self.root
            self._try_tuning(self.base.with_settings(**changes, root=root), may_shorten=number == 0)
        return self.leader

    @property
    def leader(self) -> Finished:
        return choosing.choose(self.finished, self.data.dataset)

    def _try_head(self, config: ProbeConfig, share: float) -> None:
        if not self._is_finished(config.name):
            with self._attempt(config.name, share):
                self._train(self._trainer(config), config.name)

    def _try_tuning(self, config: ProbeConfig, may_shorten: bool) -> None:
        """Train it if its measured rate allows. With `may_shorten`, fewer epochs are planned if need be."""
        if self._is_finished(config.name):
            return
        with self._attempt(config.name, share=1):
            trainer = self._trainer(config, config.name)
            epochs = self._epochs_that_fit(trainer, config.name, may_shorten)
            if epochs == trainer.schedule.epochs:
                self._train(trainer, config.name)
            else:
                name = _shortened(config.name, epochs)
                self._train(self._trainer(config.with_settings(epochs=epochs), name), name)

    def _epochs_that_fit(self, trainer: Trainer, name: str, may_shorten: bool) -> int:
        """Return the longest schedule that can be finished, counting epochs that an earlier fit saved."""
        dataset, usual = self.data.dataset, trainer.schedule.epochs
        per_epoch = trainer.expected_seconds(with_test=False) / usual
        scoring = len(dataset.split("test")) * trainer.cost.scoring
        available = self.seconds_left() - max(scoring, self.tester.expected_seconds(self.leader))
        affordable = math.floor(PLANNED_SHARE * available / per_epoch)
        if affordable >= usual:
            return usual
        for epochs in range(usual, max(0, affordable), -1):
            saved = self._checkpointer(name if epochs == usual else _shortened(name, epochs)).saved_epochs()
            if epochs - saved <= affordable:
                return epochs
        steps = affordable * math.ceil(len(dataset.split("train")) / trainer.schedule.batch_size)
        tried = [epochs for epochs in range(usual) if self._is_finished(_shortened(name, epochs))]
        if may_shorten and steps >= FEWEST_STEPS and affordable >= WORTH_ANOTHER_TRY * max(tried, default=0):
            return affordable
        needed = usual * per_epoch + scoring
        raise MpcacheError(f"It needs about {needed:,.0f} s, which the time limit does not leave.")

    def _cross_validate(self) -> None:
        doubtful = choosing.in_doubt(self.finished, self.data.dataset)
        needed = choosing.FOLDS * sum(one.run.training["seconds"]["train"] for one in doubtful)
        if not doubtful or needed > SHARE_OF_A_HEAD * self.seconds_left():
            return
        with self._attempt("Cross-validation", 2 * SHARE_OF_A_HEAD), listening(None):
            for one in doubtful:
                log.info("The validation split leaves doubt, so %s is cross-validated too.", one.name)
                config = self.base.with_settings(head=one.run.head, blocks=one.run.blocks or None)
                one.cross_validated = choosing.cross_validate(config.train, self.data, self.hardware)
                one.save()

    @contextmanager
    def _attempt(self, name: str, share: float) -> Iterator[None]:
        """Give the block a share of the time. If it fails or overruns, note that and go on."""
        try:
            with time_limit(share * (self.seconds_left() - self.tester.expected_seconds(self.leader))):
                yield
        except (MpcacheError, OutOfTimeError) as error:
            self.left_out.append({"name": name, "reason": str(error) or NO_TIME})
            log.info("%s is left out. %s", name, self.left_out[-1]["reason"])

    def _is_finished(self, name: str) -> bool:
        return any(one.name == name for one in self.finished)

    def _trainer(self, config: ProbeConfig, checkpointed_as: str | None = None) -> Trainer:
        require_time()
        if checkpointed_as is None:
            return Trainer(config.train, self.data, self.hardware)
        checkpointer = self._checkpointer(checkpointed_as)
        return Trainer(config.train, load_data(config, self.hardware), self.hardware, checkpointer)

    def _checkpointer(self, name: str) -> Checkpointer:
        return Checkpointer(self.folder / name, self.hardware.ranks, force=True)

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


def _shortened(name: str, epochs: int) -> str:
    return f"{name}-{epochs}epochs"
