"""From a scored model to a run."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch

from mpcache.errors import require_share
from mpcache.heads import HEADS
from mpcache.heads.building import build_head, require_task
from mpcache.heads.head import Head
from mpcache.jobs.arguments import field_names
from mpcache.jobs.material import Material
from mpcache.specs import REGRESSION, Json
from mpcache.training.metrics import metrics_by_target
from mpcache.training.network import BACKBONE_PREFIX, Network, parameter_count
from mpcache.training.optimiser import lars_reach
from mpcache.training.regimen import Regimen
from mpcache.training.results import Result
from mpcache.training.runs import Run
from mpcache.version import __version__

LEAST_REACH = 2  # on EuroSAT, validation accuracy falls steeply below this, and peaks near twice this


class Model(NamedTuple):
    """What the user asked to have trained."""

    head: str
    head_options: Json
    tuning: str | None
    tuning_options: Json
    init_std: float | None = None

    def new_head(self, material: Material, seed: int) -> Head:
        require_task(self.head, material.dataset.task)
        require_share(init_std=self.init_std or 0)
        classes = len(material.dataset.classes)
        return build_head(self.head, material.shape, classes, self.head_options, seed, self.init_std)


@dataclass(frozen=True)
class Trained:
    material: Material
    model: Model
    result: Result
    mode: str = "cached"
    more: Json = field(default_factory=dict)

    @property
    def samples(self) -> np.ndarray:
        return self.material.samples if self.material.may_share_images else self.material.samples[:0]

    def summary(self, total_seconds: float) -> Json:
        fitted = self.result.fitted
        return {
            "mode": self.mode,
            "trainable_parameters": parameter_count(fitted.model),
            "metrics": self.result.metrics,
            "metrics_by_target": self._metrics_by_target(),
            "calibration": self.result.calibration,
            "choices": fitted.choices,
            "cached": None,
            "pruning": None,
            **self.more,
            "samples": len(self.samples),
            "warnings": self.material.warnings() + self.training_warnings(),
            "seconds": {"train": fitted.seconds, "total": total_seconds},
        }

    def training_warnings(self) -> list[str]:
        settings, rate = self.result.settings, self.result.fitted.choices.get("lr")
        if not (rate and self.model.init_std and settings["optimiser"] == "lars"):
            return []
        images = len(self.material.training_items(settings["refit"]))
        steps = settings["epochs"] * math.ceil(images / settings["batch_size"])
        reach = lars_reach(settings["head_lr"] or rate, steps)
        if reach >= LEAST_REACH:
            return []
        return [
            f"In {steps:,} steps at this rate, LARS leaves much of the head's random start, so the figures "
            f"understate the backbone. Multiply the rate or --epochs by about {2 * LEAST_REACH / reach:,.0f}."
        ]

    def as_run(self, summary: Json, asked: Json, marks: Json) -> Run:
        """The run's settings are those `asked` for, under those that were used, under the `marks`."""
        material, fitted = self.material, self.result.fitted
        head, state, unreached = fitted.model, {}, []
        if isinstance(fitted.model, Network):
            head, unreached = fitted.model.head, fitted.model.backbone.unreached()
            state = {BACKBONE_PREFIX + name: v for name, v in fitted.model.backbone.own_state().items()}
        return Run(
            task=material.dataset.task,
            backbone=material.backbone,
            shape=material.shape,
            classes=material.dataset.classes,
            head=self.model.head,
            head_options=head.options,
            tuning=self.model.tuning,
            tuning_options=self.model.tuning_options,
            unreached=unreached,
            scale=self.result.rescaling[0],
            shift=self.result.rescaling[1],
            training={
                **summary,
                "settings": self._settings(asked) | marks,
                "history": fitted.history,
                "versions": {"mpcache": __version__, "torch": str(torch.__version__)},
            },
            weights={
                n: v.detach().cpu().contiguous().numpy() for n, v in (head.state_dict() | state).items()
            },
            samples=self.samples,
            trained_on=material.trained_on(self.result.settings["refit"]),
            embedded_backbone=material.embedded_backbone,
        )

    def _metrics_by_target(self) -> Json | None:
        if self.result.task != REGRESSION:
            return None
        names, splits = self.material.dataset.classes, self.result.splits
        return {split: metrics_by_target(names, one.outcomes, one.targets) for split, one in splits.items()}

    def _settings(self, asked: Json) -> Json:
        """Those that played a part. With the head and the tuning, they are a recipe that repeats the run."""
        settings = {"source": str(self.material.path), **asked, **self.result.settings}
        rate, idle = self.result.fitted.choices.get("lr"), []
        settings["lr"] = settings["lr"] or [rate]
        if rate is None:
            idle += field_names(Regimen)
        if self.mode == "live" or not HEADS[self.model.head].reads_tokens:
            idle.append("train_tokens")
        if settings["optimiser"] not in (None, "adamw"):
            idle.append("betas")
        return {name: value for name, value in settings.items() if name not in idle}
