"""Turning a scored model into a Run."""

import math
from typing import NamedTuple

import numpy as np
import torch

from mpcache.config.training import LIVE, OptimisationConfig, TrainConfig
from mpcache.data.dataset import Dataset
from mpcache.evaluation.abstention import thresholds_of
from mpcache.evaluation.scored import Scored, calibration_error
from mpcache.runs.run import BACKBONE_PREFIX, Run
from mpcache.specs import Json
from mpcache.training.data import TrainingData
from mpcache.training.network import Network, parameter_count
from mpcache.training.optimiser import lars_reach
from mpcache.training.results import ScoredModel
from mpcache.version import __version__

LEAST_REACH = 2  # on EuroSAT, validation accuracy falls steeply below this, and peaks near twice this


class TrainingResult(NamedTuple):
    run: Run
    splits: dict[str, Scored]  # each image's outcome, for the report


class TuningFacts(NamedTuple):
    options: Json
    untuned: Json | None = None  # the same head's validation figures on the cache
    pruning: Json | None = None


def record(
    model: ScoredModel,
    config: TrainConfig,
    data: TrainingData,
    settings: Json,
    tuning: TuningFacts,
    novelty: dict[str, np.ndarray],
) -> TrainingResult:
    """`settings` are those that the trainer worked with."""
    fitted, dataset = model.fitted, data.dataset
    head, tuned_state, unreached = fitted.model, {}, []
    needs_version_2 = bool(data.blocks or config.tuning.from_block)
    if isinstance(fitted.model, Network):
        head, unreached = fitted.model.head, fitted.model.backbone.unreached()
        needs_version_2 |= fitted.model.backbone.has_joined_projections
        tuned_state = {BACKBONE_PREFIX + name: v for name, v in fitted.model.backbone.own_state().items()}
    samples = data.samples if config.samples else data.samples[:0]
    run = Run(
        format_version=2 if needs_version_2 else data.backbone.preprocessing.format_version,
        task=dataset.task,
        blocks=list(data.blocks),
        from_block=config.tuning.from_block,
        backbone=data.backbone,
        shape=data.shape,
        classes=dataset.classes,
        head=config.head,
        head_options=head.options,
        tuning=config.tune,
        tuning_options=tuning.options,
        unreached=unreached,
        scale=model.rescaling[0],
        shift=model.rescaling[1],
        training={
            "mode": config.mode,
            "trainable_parameters": parameter_count(fitted.model),
            **figures_of(model.splits, dataset, dataset.classes, model.temperature),
            "choices": fitted.choices,
            "cached": tuning.untuned,
            "pruning": tuning.pruning,
            "samples": len(samples),
            **({} if data.truncated is None else {"input": "text", "truncated": data.truncated}),
            "warnings": data.warnings(config.balance)
            + _lars_warnings(config, data, settings, fitted.choices),
            "seconds": {"train": fitted.seconds, "total": fitted.seconds},
            "settings": _used_settings(config, settings, fitted.choices, head.reads_tokens),
            "history": fitted.history,
            "versions": {"mpcache": __version__, "torch": str(torch.__version__)},
        },
        weights={
            name: v.detach().cpu().contiguous().numpy()
            for name, v in (head.state_dict() | tuned_state).items()
        },
        novelty=novelty,
        tokenizer=data.tokenizer,
        samples=samples,
        trained_on=data.trained_on(config.refit),
        embedded_backbone=data.embedded_backbone,
    )
    return TrainingResult(run, model.splits)


def figures_of(splits: dict[str, Scored], dataset: Dataset, classes: list[str], temperature: float) -> Json:
    """The entries of a run's record that follow from its outcomes."""
    task, by_target, calibration, thresholds = dataset.task, None, None, None
    if task.has_classes:
        errors = {
            name: {stage: calibration_error(bins) for stage, bins in scored.reliability().items()}
            for name, scored in splits.items()
        }
        calibration = {"temperature": temperature, "error": errors}
        thresholds = thresholds_of({name: scored.answers for name, scored in splits.items()})
    else:
        by_target = {
            name: task.metrics_by_target(classes, scored.outcomes, scored.targets)
            for name, scored in splits.items()
        }
    metrics = {
        name: scored.metrics | dataset.own_figures(dataset.split(name), scored.outcomes, classes)
        for name, scored in splits.items()
    }
    return {
        "metrics": metrics,
        "metrics_by_target": by_target,
        "calibration": calibration,
        "thresholds": thresholds,
    }


def _used_settings(config: TrainConfig, settings: Json, choices: Json, reads_tokens: bool) -> Json:
    """The settings that played a part. With the head and the tuning, they repeat the run."""
    unused = set() if "lr" in choices else set(OptimisationConfig.settings())  # a solved head has no rate
    if config.mode == LIVE or not (reads_tokens or config.tune):
        unused.add("train_tokens")
    if config.optimisation.optimiser not in (None, "adamw"):
        unused.add("betas")
    settings = settings | {"seed": config.seed, "lr": settings["lr"] or [choices.get("lr")]}
    if not config.samples:  # so that repeating the run does not put the images back in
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
