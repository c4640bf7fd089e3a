"""What is fitted, and its record as a Run. TunedNetwork extends this from a head to a head with a tuning."""

import math

import torch

from mpcache.config.training import LIVE, OptimisationConfig, TrainConfig
from mpcache.heads.head import Head, SolvedHead
from mpcache.heads.linear import LinearProbe
from mpcache.runs.run import BACKBONE_PREFIX, Record, Run
from mpcache.runtime.progress import log
from mpcache.runtime.version import __version__
from mpcache.specs import Json
from mpcache.tasks.task import Serving
from mpcache.training.data import TrainingData
from mpcache.training.dry_run import Cost
from mpcache.training.fitting import Fitter
from mpcache.training.network import Network, parameter_count
from mpcache.training.optimiser import lars_reach
from mpcache.training.schedule import Schedule
from mpcache.training.scoring import Fitted

MOST_KEPT = 2**24  # of a run's outputs on validation, from which it is blended and refitted
LEAST_REACH = 2  # on EuroSAT, validation accuracy falls steeply below this, and peaks near twice this


class Method:
    """A head on a frozen backbone."""

    def __init__(self, config: TrainConfig, data: TrainingData, head: Head) -> None:
        self.config = config
        self.data = data
        self.head = head
        self.tuning_options: Json = {}
        self.is_searched = False  # whether only a refit is left to do

    def prepare(self, schedule: Schedule, precision: str) -> Cost:
        """Refuse what cannot train, and measure a slow method's cost. A head's is negligible."""
        return Cost(0.0, 0.0)

    def expected_seconds(self, schedule: Schedule, cost: Cost, with_test: bool) -> float:
        return 0.0

    def pruning(self, fitted: Fitted) -> Json | None:
        return None

    def fit(self, fitter: Fitter) -> Fitted:
        config = self.config
        head = self.head
        if isinstance(head, SolvedHead) and head.is_solved_with(config.optimisation.optimiser):
            is_unaugmented = config.mode == LIVE and not config.reads_text
            note = " on the plain images, with no augmentation" if is_unaugmented else ""
            log.info("Solving %s%s.", config.head, note)
            return self._linear_probe(fitter) if type(head) is LinearProbe else fitter.solve(head)
        # A linear probe reads the summary as it is, so it cannot be folded in after a BatchNorm.
        can_mix = head.can_mix_in_linear and not head.options.get("batch_norm")
        mixes = config.mix and can_mix and (fitter.validation or fitter.chosen)
        fitter.announce(config.head)
        return fitter.train(head, self._linear_probe(fitter) if mixes else None)

    def _linear_probe(self, fitter: Fitter) -> Fitted:
        """It is solved once, however many candidates on this data mix it in."""

        def solve() -> Fitted:
            return fitter.solve(LinearProbe(self.data.shape, fitter.objective.outputs))

        return solve() if fitter.chosen else self.data.shared(("linear", self.config.balance), solve)


def make_run(fitted: Fitted, method: Method, settings: Json, serving: Serving) -> Run:
    """`settings` are those that the trainer worked with."""
    config = method.config
    data = method.data
    is_refitted = bool(config.refit)
    outputs = fitted.validation_outputs
    head = fitted.model
    state = {}
    unreached = []
    if isinstance(fitted.model, Network):
        head = fitted.model.head
        state = {BACKBONE_PREFIX + name: values for name, values in fitted.model.backbone.own_state().items()}
        unreached = fitted.model.backbone.unreached()
    state = head.state_dict() | state
    record = Record(
        mode=config.mode,
        trainable_parameters=parameter_count(fitted.model),
        choices=dict(fitted.choices),
        truncated=data.truncated,
        untrained=data.untrained_classes(is_refitted),
        warnings=data.warnings(bool(config.balance)) + _lars_warnings(config, data, settings, fitted.choices),
        seconds={"train": fitted.seconds, "total": fitted.seconds},
        settings=_used_settings(config, settings, fitted.choices, head.reads_tokens),
        history=fitted.history,
        versions={"mpcache": __version__, "torch": str(torch.__version__)},
    )
    return Run(
        task=data.dataset.task,
        blocks=list(data.blocks),
        from_block=config.tuning.from_block,
        backbone=data.backbone,
        shape=data.shape,
        bases=data.bases_for(config),
        classes=data.dataset.classes,
        head=config.head,
        head_options=head.options,
        tuning=config.tune,
        tuning_options=method.tuning_options,
        unreached=unreached,
        serving=serving,
        validation_outputs=outputs.cpu().numpy()
        if outputs is not None and outputs.numel() <= MOST_KEPT
        else None,
        record=record,
        weights={name: values.detach().cpu().contiguous().numpy() for name, values in state.items()},
        tokenizer=data.tokenizer,
        trained_on=data.trained_on(is_refitted),
        embedded_backbone=data.embedded_backbone,
    )


def _used_settings(config: TrainConfig, settings: Json, choices: Json, reads_tokens: bool) -> Json:
    """The settings that played a part. With the head and the tuning, they repeat the run."""
    unused = set() if "lr" in choices else set(OptimisationConfig.settings())  # a solved head has no rate
    if config.mode == LIVE or not (reads_tokens or config.tune):
        unused.add("train_tokens")
    if config.optimisation.optimiser not in (None, "adamw"):
        unused.add("betas")
    settings = settings | {"seed": config.seed, "lr": settings["lr"] or [choices.get("lr")]}
    if not config.samples:  # so that repeating the run does not put the thumbnails back in
        settings["samples"] = False
    return {name: value for name, value in settings.items() if name not in unused}


def _lars_warnings(config: TrainConfig, data: TrainingData, settings: Json, choices: Json) -> list[str]:
    if not ("lr" in choices and config.init_std and config.optimisation.optimiser == "lars"):
        return []
    images = len(data.training_items(bool(config.refit)))
    steps = settings["epochs"] * math.ceil(images / settings["batch_size"])
    reach = lars_reach(settings["head_lr"] or choices["lr"], steps)
    if reach >= LEAST_REACH:
        return []
    return [
        f"In {steps:,} steps at this rate, LARS leaves much of the head's random start, so the figures "
        f"understate the backbone. Multiply the rate or --epochs by about {2 * LEAST_REACH / reach:,.0f}."
    ]
