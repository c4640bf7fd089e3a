"""Turning a scored model into a Run."""

import math

import torch

from mpcache.config.training import LIVE, OptimisationConfig, TrainConfig
from mpcache.runs.run import BACKBONE_PREFIX, Record, Run
from mpcache.runtime.version import __version__
from mpcache.specs import Json
from mpcache.training.data import TrainingData
from mpcache.training.methods import Method
from mpcache.training.network import Network, parameter_count
from mpcache.training.optimiser import lars_reach
from mpcache.training.scoring import Fitted

LEAST_REACH = 2  # on EuroSAT, validation accuracy falls steeply below this, and peaks near twice this


def make_run(
    fitted: Fitted, method: Method, settings: Json, rescaling: tuple[list[float], list[float]]
) -> Run:
    """`settings` are those that the trainer worked with."""
    config = method.config
    data = method.data
    head = fitted.model
    state = {}
    unreached = []
    if isinstance(fitted.model, Network):
        head = fitted.model.head
        state = {BACKBONE_PREFIX + name: values for name, values in fitted.model.backbone.own_state().items()}
        unreached = fitted.model.backbone.unreached()
    record = Record(
        mode=config.mode,
        trainable_parameters=parameter_count(fitted.model),
        choices=dict(fitted.choices),
        truncated=data.truncated,
        untrained=data.untrained_classes(config.refit),
        warnings=data.warnings(config.balance) + _lars_warnings(config, data, settings, fitted.choices),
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
        classes=data.dataset.classes,
        head=config.head,
        head_options=head.options,
        tuning=config.tune,
        tuning_options=method.tuning_options,
        unreached=unreached,
        scale=rescaling[0],
        shift=rescaling[1],
        record=record,
        weights={
            name: v.detach().cpu().contiguous().numpy() for name, v in (head.state_dict() | state).items()
        },
        novelty={},
        tokenizer=data.tokenizer,
        trained_on=data.trained_on(config.refit),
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
    steps = settings["epochs"] * math.ceil(len(data.training_items(config.refit)) / settings["batch_size"])
    reach = lars_reach(settings["head_lr"] or choices["lr"], steps)
    if reach >= LEAST_REACH:
        return []
    return [
        f"In {steps:,} steps at this rate, LARS leaves much of the head's random start, so the figures "
        f"understate the backbone. Multiply the rate or --epochs by about {2 * LEAST_REACH / reach:,.0f}."
    ]
