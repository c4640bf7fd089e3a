"""Fitting a head together with a tuning of the backbone."""

from dataclasses import replace
from datetime import timedelta

import torch

from mpcache.config.training import TrainConfig
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError
from mpcache.progress import log
from mpcache.runs.restoring import load_tuning
from mpcache.runs.run import Run
from mpcache.specs import Json, to_json
from mpcache.training.data import TrainingData
from mpcache.training.dry_run import Cost, dry_run
from mpcache.training.fitting import Fitted, Fitter
from mpcache.training.network import Network, trainable
from mpcache.training.pruning import PruningSearch, pruning_of, require_prunable
from mpcache.training.schedule import Schedule
from mpcache.training.warm_start import continued_head, require_same_model
from mpcache.tuning.tuned import Tuned, tuning_named
from mpcache.tuning.tuning import Start, Tuning

WARM_HEAD_RATE = 1e-4


def configured_tuning(config: TrainConfig, earlier: Run | None) -> Tuning:
    assert config.tune
    if earlier:
        require_same_model(earlier, config)
    options = earlier.tuning_options if earlier and earlier.tuning else config.tuning.options.given()
    tuning = tuning_named(config.tune, options)
    if config.tuning.prunes:
        require_prunable(tuning)
    return tuning


class TunedNetwork:
    def __init__(self, config: TrainConfig, data: TrainingData, hardware: Hardware) -> None:
        assert data.model
        self.data, self.hardware, earlier = data, hardware, data.earlier
        tuning = configured_tuning(config, earlier)
        head = continued_head(earlier, data, config) if earlier else data.new_head(config, config.seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(config.seed + 1)  # the head has drawn from the seed itself
            tuned = Tuned(data.model, tuning, Start.NEUTRAL if earlier else Start.FRESH)
        if earlier and earlier.tuning:
            load_tuning(earlier, tuned)
        self.network = Network(tuned, head).to(hardware.device)
        self.heads, self.rows = {config.head: head}, [(config.head, config.seed)]
        self.search: PruningSearch | None = None

        rates = config.optimisation
        if not (rates.lr or rates.base_lr):  # the user's --lr holds for both; by default, each has its own
            head_lr = rates.head_lr or (WARM_HEAD_RATE if earlier else head.learning_rate)
            rates = replace(rates, lr=(tuning.learning_rate,), head_lr=head_lr)
        self.tuning_options = to_json(tuning)
        self.config = replace(config, optimisation=rates)

    def prepare(self, schedule: Schedule, precision: str) -> None:
        """Try one pass, to refuse what cannot train and to say how long the training will take."""
        config, ranks = self.config, self.hardware.ranks.count
        if config.tuning.prunes:
            self.search = PruningSearch(self.network, config.tuning, "val" in self.data.dataset.split_sizes)
        batch = schedule.images_in_a_pass(ranks)
        cost = dry_run(self.network, self.data.samples, batch, precision, self.hardware.device)
        if not trainable(self.network.backbone):
            raise MpcacheError(
                f"--tune {config.tune}, with these options, trains nothing that the {config.head} head reads."
            )
        duration = timedelta(seconds=round(self._expected_seconds(schedule, cost) / ranks))
        log.info("Estimated time: %s, at %.1f images a second.", duration, ranks / cost.training)

    def fit(self, fitter: Fitter) -> list[Fitted]:
        fitter.announce(f"{self.config.head} with {self.config.tune}")
        if self.search and fitter.chosen:
            return [self.search.refit(fitter)]
        [fitted] = fitter.train([self.network])
        return [self.search.run(fitter, fitted) if self.search else fitted]

    def pruning(self, fitted: Fitted) -> Json | None:
        return self.search.report if self.search else pruning_of(fitted.model)

    def _expected_seconds(self, schedule: Schedule, cost: Cost) -> float:
        train, val, test = (len(self.data.dataset.split(name)) for name in ("train", "val", "test"))
        epochs, search = schedule.all_epochs, self.search
        one_training = epochs * train * cost.training + (epochs + 1) * val * cost.scoring
        seconds = schedule.candidates * one_training + test * cost.scoring
        if self.config.refit and val:
            seconds += epochs * (train + val) * cost.training
        if search:
            seconds += search.retrainings * one_training + search.scoring_passes * train * cost.training
            log.info(
                "Pruning adds scoring passes (%d) and whole retrainings (%d).",
                search.scoring_passes,
                search.retrainings,
            )
        return seconds
