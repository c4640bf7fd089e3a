"""The one training loop. It trains any number of models, all on the same batches."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.allocator import keep_freed_memory
from mpcache.devices import own_random_numbers
from mpcache.heads.objectives import Objective
from mpcache.progress import log, progress
from mpcache.scoped_settings import attributes_set
from mpcache.specs import Json
from mpcache.training.checkpointer import Checkpoint
from mpcache.training.network import trainable
from mpcache.training.schedule import Schedule
from mpcache.training.splits import Split
from mpcache.training.step import GraphedStep, Step
from mpcache.training.stopwatch import Stopwatch

LIVE_STEPS_BETWEEN_CHECKS = 20  # a live epoch can take hours, too long to spend on a loss that is not finite


@dataclass
class Candidate:
    model: nn.Module
    learning_rate: float
    weight_decay: float
    history: list[Json] = field(default_factory=list)  # one entry for each epoch
    seconds: float = 0.0  # of its own steps
    reading_seconds: float = 0.0  # spent on reading batches, which all candidates share
    diverged_in: int | None = None  # the epoch in which it diverged


@dataclass(frozen=True, kw_only=True)
class Loop:
    source: Split
    objective: Objective
    schedule: Schedule
    seed: int
    precision: str
    runs_backbone: bool = False
    checkpoint: Checkpoint | None = None  # where each epoch is saved, and found again after a kill
    report: Callable[[Candidate], None] | None = None  # is told of each finished epoch
    watch: Callable[[nn.Module], Json] | None = None  # adds to each epoch's entry in the history

    def train(self, candidates: list[Candidate]) -> None:
        """Train the models in place. One that diverges is marked and stops training."""
        keep_freed_memory()
        source, schedule, ranks = self.source, self.schedule, self.source.ranks
        is_graphed = source.device.type == "cuda" and ranks.count == 1 and not self.runs_backbone
        kind = GraphedStep if is_graphed else Step
        steps = [
            kind(one.model, self.objective, schedule.config, one.weight_decay, self.precision, ranks)
            for one in candidates
        ]
        state = {
            f"{n}/{name}": values for n, step in enumerate(steps) for name, values in step.state().items()
        }
        random = np.random.default_rng(self.seed)
        first = self._resume(candidates, state, random)
        images = (schedule.all_epochs - first) * self._batches * schedule.batch_size
        with _repeatable(source.device), progress("Training", images, source.noun) as advance:
            for epoch in range(first, schedule.all_epochs):
                running = [pair for pair in zip(candidates, steps, strict=True) if not pair[0].diverged_in]
                if not running:
                    break
                self._epoch(epoch, running, random, advance)
                if self.checkpoint:
                    kept = [{k: v for k, v in vars(one).items() if k != "model"} for one in candidates]
                    facts = {"epochs": epoch + 1, "random": random.bit_generator.state, "candidates": kept}
                    self.checkpoint.save(state, facts)
                for candidate, _ in running:  # after saving, so that an error in a callback loses nothing
                    if self.report and not candidate.diverged_in:
                        self.report(candidate)
        for step in steps:
            step.optimiser.adopt_averages()
            step.model.eval()

    @property
    def _batches(self) -> int:
        return math.ceil(len(self.source) / self.schedule.batch_size)

    def _resume(
        self, candidates: list[Candidate], state: dict[str, Tensor], random: np.random.Generator
    ) -> int:
        facts = self.checkpoint.load_into(state) if self.checkpoint else None
        if facts is None:
            return 0
        log.info("Resuming after epoch %d of %d.", facts["epochs"], self.schedule.all_epochs)
        random.bit_generator.state = facts["random"]
        for candidate, kept in zip(candidates, facts["candidates"], strict=True):
            vars(candidate).update(kept)
        return facts["epochs"]

    def _epoch(
        self,
        epoch: int,
        running: list[tuple[Candidate, Step]],
        random: np.random.Generator,
        advance: Callable[[int], None],
    ) -> None:
        source, schedule, started = self.source, self.schedule, time.perf_counter()
        _seed_dropout(source.device, [self.seed, epoch, source.ranks.rank])
        stopwatches = [Stopwatch(source.device) for _ in running]
        for candidate, _ in running:
            candidate.model.train()
        for index, batch in enumerate(source.shuffled(schedule.batch_size, schedule.train_tokens, random)):
            place = (epoch, index, self._batches)
            for (candidate, step), stopwatch in zip(running, stopwatches, strict=True):
                step.optimiser.backbone_rate.fill_(schedule.rate(candidate.learning_rate, *place))
                step.optimiser.head_rate.fill_(
                    schedule.rate(schedule.config.head_lr or candidate.learning_rate, *place)
                )
                with stopwatch.running():
                    step(batch)
            advance(schedule.batch_size)
            is_checked = self.runs_backbone and index % LIVE_STEPS_BETWEEN_CHECKS == 1
            if is_checked and not any(math.isfinite(self._mean_loss(step)) for _, step in running):
                break
        own_seconds = [stopwatch.read() for stopwatch in stopwatches]
        reading = max(0.0, time.perf_counter() - started - sum(own_seconds))
        for (candidate, step), seconds in zip(running, own_seconds, strict=True):
            candidate.seconds += seconds
            candidate.reading_seconds += reading
            self._close_epoch(epoch + 1, candidate, step)

    def _close_epoch(self, number: int, candidate: Candidate, step: Step) -> None:
        loss = self._mean_loss(step)
        step.summed_loss.zero_()
        weights = torch.stack([values.detach().abs().max() for values in trainable(candidate.model).values()])
        if not math.isfinite(loss + weights.square().sum().item()):
            candidate.diverged_in = number
            return
        # Each rank's BatchNorm saw only its share.
        self.source.ranks.copy_from_first(list(candidate.model.buffers()))
        watched = self.watch(candidate.model.eval()) if self.watch else {}
        candidate.history.append({"epoch": number, "loss": loss, **watched})
        if self.runs_backbone:
            figures = "".join(f", {name} {value:.4g}" for name, value in watched.items())
            log.info("Epoch %d of %d: loss %.4g%s.", number, self.schedule.all_epochs, loss, figures)

    def _mean_loss(self, step: Step) -> float:
        return float(np.mean(self.source.ranks.gather(step.summed_loss.item()))) / self._batches


def _seed_dropout(device: torch.device, seeds: list[int]) -> None:
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


@contextmanager
def _repeatable(device: torch.device) -> Iterator[None]:
    """Make cuDNN's gradients deterministic for the block, and restore the caller's random state after it."""
    with attributes_set(torch.backends.cudnn, deterministic=True), own_random_numbers(device):
        yield
