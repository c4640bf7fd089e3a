"""From new models to the best fitted ones. The test split never comes here."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Self, TypeVar

import numpy as np
from torch import Tensor, nn

from mpcache.errors import DivergedError
from mpcache.figures import HEADLINES
from mpcache.heads.head import SolvedHead
from mpcache.heads.mp import MomentProbe, takes_mix
from mpcache.heads.objectives import LazyOutputs, Objective, in_parts
from mpcache.progress import log, progress
from mpcache.specs import REGRESSION, Json
from mpcache.training.loop import Loop, Trainee
from mpcache.training.metrics import metrics_of
from mpcache.training.network import clone
from mpcache.training.regimen import Regimen
from mpcache.training.scoring import outputs_of, served_outcomes
from mpcache.training.splits import Split
from mpcache.training.unfinished import Unfinished

LINEAR_SHARES = tuple(step / 10 for step in range(11))

Key = TypeVar("Key", bound=Hashable)


@dataclass(kw_only=True)
class Fitted:
    model: Any  # a Head, or a Network
    seconds: float
    validation_outputs: Tensor | None
    choices: Json = field(default_factory=dict)
    history: list[Json] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Fitter:
    task: str
    training: Split
    validation: Split | None
    objective: Objective
    regimen: Regimen
    seed: int
    precision: str
    unfinished: Unfinished | None = None
    chosen: Json = field(default_factory=dict)  # by an earlier search, and now taken as given

    @property
    def images_in_a_pass(self) -> int:
        return self.regimen.images_in_a_pass(self.training.ranks.count)

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def announce(self, what: str) -> None:
        log.info(
            "Training %s on %s images for %d epoch%s, on %s in %s.",
            *(what, f"{len(self.training):,}", self.regimen.all_epochs, "s" * (self.regimen.all_epochs != 1)),
            *(self.training.device, self.precision),
        )

    def solve(self, head: SolvedHead) -> Fitted:
        started = time.perf_counter()
        head.to(self.training.device).eval()
        choices = head.solve(self.training, self.validation, self.objective, self.chosen)
        outputs = outputs_of([head], self.validation)[0] if self.validation else None
        seconds = time.perf_counter() - started
        return Fitted(model=head, seconds=seconds, validation_outputs=outputs, choices=choices)

    def train(
        self, models: Mapping[Key, Any], linear: Fitted | None = None, stage: str = "training"
    ) -> dict[Key, Fitted]:
        """Train a copy of each model for each rate and decay, and keep the best.

        `linear` is mixed into MP heads.
        """
        rates, decays = self.regimen.lr, self.regimen.weight_decay
        if self.chosen:
            rates, decays = (self.chosen["lr"],), (self.chosen["weight_decay"],)
            stage += f"-again-{rates[0]}-{decays[0]}"
        candidates = {
            key: [
                Trainee(clone(model.to(self.training.device)), rate, decay)
                for rate in rates or (model.learning_rate,)
                for decay in decays
            ]
            for key, model in models.items()
        }
        Loop(
            source=self.training,
            objective=self.objective,
            regimen=self.regimen,
            seed=self.seed,
            precision=self.precision,
            stage=self.unfinished.stage(stage) if self.unfinished else None,
            watch=self._watch if self.validation and self.training.is_live else None,
        ).train([trainee for trainees in candidates.values() for trainee in trainees])
        return {key: self._best(trainees, linear) for key, trainees in candidates.items()}

    def validation_figure(self, outputs: Tensor | LazyOutputs) -> float:
        assert self.validation
        targets, rescaling = self.validation.targets.cpu().numpy(), self.objective.rescaling(1)
        outcomes = [
            served_outcomes(self.task, values.cpu().numpy(), targets[rows], *rescaling)
            for rows, values in in_parts(outputs, len(targets), self.objective.outputs)
        ]
        return metrics_of(self.task, np.concatenate(outcomes), targets)[HEADLINES[self.task]]

    def _watch(self, model: nn.Module) -> Json:
        assert self.validation
        [outputs] = outputs_of([model], self.validation)
        if not _is_finite(outputs):  # the next epoch finds that it has diverged
            return {}
        return {f"val_{HEADLINES[self.task]}": self.validation_figure(outputs)}

    def _best(self, trainees: list[Trainee], linear: Fitted | None) -> Fitted:
        started, alive = time.perf_counter(), self._survivors(trainees)
        linear = linear if takes_mix(alive[0].model) else None
        best, share, outputs = alive[0], self.chosen.get("linear_share", 0.0), None
        if self.validation:
            best, share, outputs = self._choose(alive, linear.validation_outputs if linear else None)
        seconds = time.perf_counter() - started + max(trainee.reading_seconds for trainee in trainees)
        seconds += sum(trainee.seconds for trainee in trainees)
        choices = {"lr": best.learning_rate, "weight_decay": best.weight_decay}
        if linear and isinstance(best.model, MomentProbe):
            best.model.mix_in(linear.model.classifier, share)
            choices = linear.choices | {"linear_share": share} | choices
            seconds += linear.seconds
        return Fitted(
            model=best.model,
            seconds=seconds,
            validation_outputs=outputs,
            choices=choices,
            history=best.history,
        )

    def _choose(self, trainees: list[Trainee], of_linear: Tensor | None) -> tuple[Trainee, float, Tensor]:
        """The best trainee, the linear probe's share in it, and their outputs on validation."""
        assert self.validation
        targets, outputs = self.validation.targets, outputs_of([t.model for t in trainees], self.validation)
        finite = [index for index, values in enumerate(outputs) if _is_finite(values)]
        if not finite:
            raise DivergedError("The trained model's outputs are not finite. Use a lower --lr.")

        def badness(index: int, share: float) -> tuple[float, ...]:
            def mixed(rows: slice) -> Tensor:
                own = outputs[index][rows]
                return own if of_linear is None else own.lerp(of_linear[rows], share)

            if self.regimen.choose_by == "loss":
                return (self.objective.tempered(mixed, targets).loss,)
            sign = 1 if self.task == REGRESSION else -1
            return sign * self.validation_figure(mixed), trainees[index].learning_rate

        pairs, ranking = list(product(finite, (0.0,) if of_linear is None else LINEAR_SHARES)), {}
        with progress("Choosing", len(pairs), "candidates") as advance:
            for pair in pairs:
                ranking[pair] = badness(*pair) if len(pairs) > 1 else ()
                advance(1)
        index, share = min(pairs, key=ranking.__getitem__)
        best = outputs[index] if of_linear is None else outputs[index].lerp_(of_linear, share)
        return trainees[index], share, best

    def _survivors(self, trainees: list[Trainee]) -> list[Trainee]:
        if all(trainee.diverged_in for trainee in trainees):
            remedy = ", or --precision bf16 or fp32" if self.precision == "fp16" else ""
            raise DivergedError(
                f"The loss is not finite in epoch {trainees[0].diverged_in}. Use a lower --lr{remedy}."
            )
        for trainee in trainees:
            if trainee.diverged_in:
                log.warning("The learning rate %g diverged and is dropped.", trainee.learning_rate)
        return [trainee for trainee in trainees if not trainee.diverged_in]


def _is_finite(values: Tensor) -> bool:
    """Unlike `isfinite`, the extremes need no copy."""
    return all(extreme.isfinite() for extreme in values.aminmax())
