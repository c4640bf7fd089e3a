"""From new models to the best fitted ones. The test split never comes here."""

import time
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self, TypeVar

from torch import Tensor, nn

from mpcache.errors import DivergedError
from mpcache.figures import HEADLINES
from mpcache.heads.head import SolvedHead
from mpcache.heads.mp import MomentProbe
from mpcache.heads.objectives import Objective
from mpcache.progress import log
from mpcache.specs import Json
from mpcache.training.loop import Loop, Trainee
from mpcache.training.metrics import metrics_of
from mpcache.training.network import clone
from mpcache.training.recipe import Recipe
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
    recipe: Recipe
    seed: int
    precision: str
    unfinished: Unfinished | None = None

    @property
    def images_in_a_pass(self) -> int:
        return self.recipe.images_in_a_pass(self.training.ranks.count)

    def with_seed(self, seed: int) -> Self:
        return replace(self, seed=seed)

    def announce(self, what: str) -> None:
        log.info(
            "Training %s on %s images for %d epoch%s, on %s in %s.",
            *(what, f"{len(self.training):,}", self.recipe.epochs, "s" * (self.recipe.epochs != 1)),
            *(self.training.device, self.precision),
        )

    def solve(self, head: SolvedHead) -> Fitted:
        started = time.perf_counter()
        choices = head.to(self.training.device).eval().solve(self.training, self.validation, self.objective)
        outputs = outputs_of([head], self.validation)[0] if self.validation else None
        seconds = time.perf_counter() - started
        return Fitted(model=head, seconds=seconds, validation_outputs=outputs, choices=choices)

    def train(
        self, models: Mapping[Key, Any], linear: Fitted | None = None, stage: str = "training"
    ) -> dict[Key, Fitted]:
        """Train a copy of each model for each rate, and keep the best. `linear` is mixed into MP heads."""
        candidates = {
            key: [
                Trainee(clone(model.to(self.training.device)), rate)
                for rate in self.recipe.learning_rates or (model.learning_rate,)
            ]
            for key, model in models.items()
        }
        Loop(
            source=self.training,
            objective=self.objective,
            recipe=self.recipe,
            seed=self.seed,
            precision=self.precision,
            stage=self.unfinished.stage(stage) if self.unfinished else None,
            watch=self._watch if self.validation and self.training.is_live else None,
        ).train([trainee for trainees in candidates.values() for trainee in trainees])
        return {key: self._best(trainees, linear) for key, trainees in candidates.items()}

    def validation_figure(self, outputs: Tensor) -> float:
        assert self.validation
        targets = self.validation.targets.cpu().numpy()
        outcomes = served_outcomes(self.task, outputs.cpu().numpy(), targets, *self.objective.rescaling(1))
        return metrics_of(self.task, outcomes, targets)[HEADLINES[self.task]]

    def _watch(self, model: nn.Module) -> Json:
        assert self.validation
        [outputs] = outputs_of([model], self.validation)
        if not outputs.isfinite().all():  # the next epoch finds that it has diverged
            return {}
        return {f"val_{HEADLINES[self.task]}": self.validation_figure(outputs)}

    def _best(self, trainees: list[Trainee], linear: Fitted | None) -> Fitted:
        seconds, alive = sum(trainee.seconds for trainee in trainees), self._survivors(trainees)
        best, outputs, choices = alive[0], None, {}
        if self.validation:
            started, targets = time.perf_counter(), self.validation.targets
            candidates = outputs_of([trainee.model for trainee in alive], self.validation)
            linear = linear if isinstance(best.model, MomentProbe) else None

            def mixed(index: int, share: float) -> Tensor:
                if linear is None or linear.validation_outputs is None:
                    return candidates[index]
                return candidates[index].lerp(linear.validation_outputs, share)

            finite = [index for index, values in enumerate(candidates) if values.isfinite().all()]
            if not finite:
                raise DivergedError("The trained model's outputs are not finite. Use a lower --lr.")
            pairs = [(index, share) for index in finite for share in (LINEAR_SHARES if linear else (0.0,))]
            index, share = min(pairs, key=lambda pair: self.objective.tempered(mixed(*pair), targets).loss)
            best, outputs = alive[index], mixed(index, share)
            if linear and isinstance(best.model, MomentProbe):
                best.model.mix_in(linear.model.classifier, share)
                choices = linear.choices | {"linear_share": share}
                seconds += linear.seconds
            seconds += time.perf_counter() - started
        return Fitted(
            model=best.model,
            seconds=seconds,
            validation_outputs=outputs,
            choices=choices | {"learning_rate": best.learning_rate},
            history=best.history,
        )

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
