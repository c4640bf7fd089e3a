"""Fitting models, and choosing among them on validation. The test split never comes here."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import numpy as np
from torch import Tensor, nn

from mpcache.errors import DivergedError
from mpcache.heads.head import Head, SolvedHead
from mpcache.heads.objectives import LazyOutputs, Objective, in_parts
from mpcache.runtime.progress import log, progress
from mpcache.specs import Json
from mpcache.tasks import Task
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.loop import Candidate, Loop
from mpcache.training.network import clone
from mpcache.training.schedule import Schedule
from mpcache.training.scoring import Fitted, Split, compute_outputs

LINEAR_WEIGHTS = tuple(step / 10 for step in range(11))
Listener = Callable[[Json], object]  # is told of each finished epoch


@dataclass(frozen=True, kw_only=True)
class Fitter:
    task: Task
    training: Split
    validation: Split | None
    objective: Objective
    schedule: Schedule
    seed: int
    precision: str
    runs_backbone: bool
    watches: bool  # whether each epoch ends with a pass over the validation split
    listener: Listener | None = None
    checkpointer: Checkpointer | None = None
    chosen: Json = field(default_factory=dict)  # the choices of an earlier search, which this fit keeps

    def announce(self, what: str) -> None:
        epochs = "1 epoch" if self.schedule.all_epochs == 1 else f"{self.schedule.all_epochs} epochs"
        images = f"{len(self.training):,} {self.training.noun}"
        device = self.training.device
        log.info("Training %s on %s for %s, on %s in %s.", what, images, epochs, device, self.precision)

    def solve(self, head: SolvedHead) -> Fitted:
        started = time.perf_counter()
        head.to(self.training.device).eval()
        choices = head.solve(self.training, self.validation, self.objective, self.chosen)
        outputs = compute_outputs([head], self.validation)[0] if self.validation else None
        seconds = time.perf_counter() - started
        return Fitted(model=head, seconds=seconds, validation_outputs=outputs, choices=choices)

    def train(self, model: Any, linear: Fitted | None = None, stage: str = "training") -> Fitted:
        """Train a copy of the model for each rate and decay, and keep the best.

        A `linear` probe is mixed into it. `stage` names the checkpoint.
        """
        lrs = self.schedule.lr
        decays = self.schedule.config.weight_decay
        name = "refit" if self.chosen else stage
        if self.chosen:
            lrs = (self.chosen["lr"],)
            decays = (self.chosen["weight_decay"],)
            stage += f"-again-{lrs[0]}-{decays[0]}"
        model = model.to(self.training.device)
        grid = product(lrs or [model.learning_rate], decays)
        candidates = [Candidate(clone(model), lr, decay) for lr, decay in grid]

        def report(candidate: Candidate) -> None:
            if self.listener and self.training.ranks.is_first:
                epochs = self.schedule.all_epochs
                self.listener({"stage": name, **candidate.choices, "epochs": epochs, **candidate.history[-1]})

        Loop(
            source=self.training,
            objective=self.objective,
            schedule=self.schedule,
            seed=self.seed,
            precision=self.precision,
            runs_backbone=self.runs_backbone,
            checkpoint=self.checkpointer.stage(stage) if self.checkpointer else None,
            report=report,
            watch=self._watch if self.validation and (self.watches or self.listener) else None,
        ).train(candidates)
        return self._best(candidates, linear)

    def validation_metric(self, outputs: Tensor | LazyOutputs) -> float:
        """The task's headline metric, such as top-1 accuracy."""
        assert self.validation
        targets = self.validation.targets.cpu().numpy()
        plain = self.objective.plain()
        outcomes = [
            self.task.outcomes(plain.applied(values.cpu().numpy()), targets[rows])
            for rows, values in in_parts(outputs, len(targets), self.objective.outputs)
        ]
        return self.task.metrics(np.concatenate(outcomes), targets)[self.task.headline]

    def _watch(self, model: nn.Module) -> Json:
        assert self.validation
        [outputs] = compute_outputs([model], self.validation)
        if not _is_finite(outputs):  # the next epoch will detect the divergence
            return {}
        return {f"val_{self.task.headline}": self.validation_metric(outputs)}

    def _best(self, candidates: list[Candidate], linear: Fitted | None) -> Fitted:
        started = time.perf_counter()
        alive = [candidate for candidate in candidates if not candidate.diverged_in]
        if not alive:
            remedy = ", or --precision bf16 or fp32" if self.precision == "fp16" else ""
            epoch = candidates[0].diverged_in
            raise DivergedError(f"The loss is not finite in epoch {epoch}. Use a lower --lr{remedy}.")
        for candidate in candidates:
            if candidate.diverged_in:
                log.warning("The learning rate %g diverged and is dropped.", candidate.learning_rate)
        best = alive[0]
        weight = self.chosen.get("linear_share", 0.0)
        outputs = None
        if self.validation:
            best, weight, outputs = self._choose(alive, linear.validation_outputs if linear else None)
        seconds = time.perf_counter() - started + max(candidate.reading_seconds for candidate in candidates)
        seconds += sum(candidate.seconds for candidate in candidates)
        choices = best.choices
        if linear and isinstance(best.model, Head):
            best.model.mix_in(linear.model.classifier, weight)
            choices = linear.choices | {"linear_share": weight} | choices
            seconds += linear.seconds
        return Fitted(
            model=best.model,
            seconds=seconds,
            validation_outputs=outputs,
            choices=choices,
            history=best.history,
        )

    def _choose(
        self, candidates: list[Candidate], of_linear: Tensor | None
    ) -> tuple[Candidate, float, Tensor]:
        """The best candidate, the linear probe's weight in it, and their outputs on validation."""
        assert self.validation
        targets = self.validation.targets
        outputs = compute_outputs([candidate.model for candidate in candidates], self.validation)
        finite = [index for index, values in enumerate(outputs) if _is_finite(values)]
        if not finite:
            raise DivergedError("The trained model's outputs are not finite. Use a lower --lr.")

        def badness(index: int, weight: float) -> tuple[float, ...]:
            def mixed(rows: slice) -> Tensor:
                values = outputs[index][rows]
                return values if of_linear is None else values.lerp(of_linear[rows], weight)

            if self.schedule.config.choose_by == "loss":
                return (self.objective.calibrate(mixed, targets).loss,)
            return -self.task.merit(self.validation_metric(mixed)), candidates[index].learning_rate

        pairs = list(product(finite, (0.0,) if of_linear is None else LINEAR_WEIGHTS))
        ranking = {}
        with progress("Choosing", len(pairs), "candidates") as advance:
            for pair in pairs:
                ranking[pair] = badness(*pair) if len(pairs) > 1 else ()
                advance(1)
        index, weight = min(pairs, key=ranking.__getitem__)
        best = outputs[index] if of_linear is None else outputs[index].lerp_(of_linear, weight)
        return candidates[index], weight, best


def _is_finite(values: Tensor) -> bool:
    """Check the minimum and maximum only, which avoids the copy that `isfinite` makes."""
    return all(extreme.isfinite() for extreme in values.aminmax())
