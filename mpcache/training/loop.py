"""The one training loop. It trains any number of models, all on the same batches."""

import math
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mpcache.config.training import OptimisationConfig
from mpcache.features import Batch, Features
from mpcache.heads.objectives import Objective
from mpcache.runtime.devices import computing_in, forked_rng
from mpcache.runtime.host import attributes_set, keep_freed_memory
from mpcache.runtime.progress import log, progress
from mpcache.runtime.ranks import Ranks
from mpcache.specs import Json
from mpcache.training.checkpointer import Checkpoint
from mpcache.training.network import trainable
from mpcache.training.optimiser import Optimiser
from mpcache.training.schedule import Schedule
from mpcache.training.scoring import Split
from mpcache.training.stopwatch import Stopwatch

STEPS_BEFORE_CAPTURE = 3
LIVE_STEPS_BETWEEN_CHECKS = 20  # a live epoch can take hours, too long to spend on a loss that is not finite


class Step:
    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        config: OptimisationConfig,
        decay: float,
        precision: str,
        ranks: Ranks,
    ) -> None:
        self.model = model
        self.objective = objective
        self.config = config
        self.precision = precision
        self.optimiser = Optimiser(trainable(model), config, decay, scales_loss=precision == "fp16")
        self.device = self.optimiser.device
        self.summed_loss = torch.zeros((), device=self.device)
        self._ranks = ranks
        self._parallel = ranks.data_parallel(model, self.device)

    def __call__(self, batch: Batch) -> None:
        parts = batch.parts(self.config.accumulate)
        scale = self.optimiser.loss_scale
        for part in parts:
            is_quiet = self._ranks.count > 1 and part is not parts[-1]
            with self._ranks.together(), self._parallel.no_sync() if is_quiet else nullcontext():
                with computing_in(self.precision, self.device):
                    outputs = self._parallel(part.inputs)
                losses = self.objective.losses(outputs.float(), part.targets, self.config.label_smoothing)
                loss = losses.sum() / len(batch.targets)
                (loss if scale is None else loss * scale).backward()
            self.summed_loss += loss.detach()
        self.optimiser.update()

    def state(self) -> dict[str, Tensor]:
        """Return the tensors that a checkpoint needs: trainable weights, buffers and optimiser state."""
        tensors = {**trainable(self.model), **dict(self.model.named_buffers())}
        return {f"model/{name}": values for name, values in tensors.items()} | self.optimiser.state()


class GraphedStep(Step):
    """Replays a step as a CUDA graph: launching a head's hundred tiny kernels costs more than running them.

    The first steps run as usual, on a side stream as capture requires; later ones replay a CUDA graph.
    All batches must have one shape.
    """

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._stream = torch.cuda.Stream(self.device)
        self._graph = torch.cuda.CUDAGraph()
        self._fixed: list[Tensor] = []
        self._calls = 0

    def __call__(self, batch: Batch) -> None:
        self._calls += 1
        tensors = (*batch.inputs, batch.targets)
        self._fixed = self._fixed or [torch.empty_like(values) for values in tensors]
        for fixed, values in zip(self._fixed, tensors, strict=True):
            fixed.copy_(values)
        batch = Batch(Features(*self._fixed[:2]), self._fixed[2])
        if self._calls <= STEPS_BEFORE_CAPTURE:
            main = torch.cuda.current_stream(self.device)
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                super().__call__(batch)
            main.wait_stream(self._stream)
            return
        if self._calls == STEPS_BEFORE_CAPTURE + 1:
            # thread_local lets the thread that prefetches tokens go on using CUDA during the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                super().__call__(batch)
        self._graph.replay()


@dataclass
class Candidate:
    model: nn.Module
    learning_rate: float
    weight_decay: float
    history: list[Json] = field(default_factory=list)  # one entry for each epoch
    seconds: float = 0.0  # of its own steps
    reading_seconds: float = 0.0  # spent on reading batches, which all candidates share
    diverged_in: int | None = None  # the epoch in which it diverged

    @property
    def choices(self) -> Json:
        return {"lr": self.learning_rate, "weight_decay": self.weight_decay}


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
        source = self.source
        schedule = self.schedule
        ranks = self.source.ranks
        is_graphed = source.device.type == "cuda" and ranks.count == 1 and not self.runs_backbone
        kind = GraphedStep if is_graphed else Step
        steps = []
        state: dict[str, Tensor] = {}
        for number, candidate in enumerate(candidates):
            decay = candidate.weight_decay
            step = kind(candidate.model, self.objective, schedule.config, decay, self.precision, ranks)
            steps.append(step)
            state |= {f"{number}/{name}": values for name, values in step.state().items()}
        random = np.random.default_rng(self.seed)
        first = self._resume(candidates, state, random)
        images = (schedule.all_epochs - first) * self._batches * schedule.batch_size
        repeatable = attributes_set(torch.backends.cudnn, deterministic=True)
        with repeatable, forked_rng(source.device), progress("Training", images, source.noun) as advance:
            for epoch in range(first, schedule.all_epochs):
                running = [pair for pair in zip(candidates, steps, strict=True) if not pair[0].diverged_in]
                if not running:
                    break
                self._epoch(epoch, running, random, advance)
                if self.checkpoint:
                    kept = [{k: v for k, v in vars(each).items() if k != "model"} for each in candidates]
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
        source = self.source
        schedule = self.schedule
        started = time.perf_counter()
        _seed_dropout(source.device, [self.seed, epoch, source.ranks.rank])
        stopwatches = [Stopwatch(source.device) for _ in running]
        for candidate, _ in running:
            candidate.model.train()
        for index, batch in enumerate(source.shuffled(schedule.batch_size, schedule.train_tokens, random)):
            place = (epoch, index, self._batches)
            for (candidate, step), stopwatch in zip(running, stopwatches, strict=True):
                peak = candidate.learning_rate
                step.optimiser.backbone_lr.fill_(schedule.lr_at(peak, *place))
                step.optimiser.head_lr.fill_(schedule.lr_at(schedule.config.head_lr or peak, *place))
                with stopwatch.running():
                    step(batch)
            advance(schedule.batch_size)
            is_checked = self.runs_backbone and index % LIVE_STEPS_BETWEEN_CHECKS == 1
            if is_checked and not any(math.isfinite(self._mean_loss(step)) for _, step in running):
                break
        step_seconds = [stopwatch.read() for stopwatch in stopwatches]
        reading = max(0.0, time.perf_counter() - started - sum(step_seconds))
        for (candidate, step), seconds in zip(running, step_seconds, strict=True):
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
            metrics = "".join(f", {name} {value:.4g}" for name, value in watched.items())
            log.info("Epoch %d of %d: loss %.4g%s.", number, self.schedule.all_epochs, loss, metrics)

    def _mean_loss(self, step: Step) -> float:
        return float(np.mean(self.source.ranks.gather(step.summed_loss.item()))) / self._batches


def _seed_dropout(device: torch.device, seeds: list[int]) -> None:
    seed = int(np.random.SeedSequence(seeds).generate_state(1)[0])
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
