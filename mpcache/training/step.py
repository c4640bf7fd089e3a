"""One model's forward pass, backward pass and update, with nothing that waits for the device."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from mpcache.config.training import OptimisationConfig
from mpcache.devices import computing_in
from mpcache.features import Batch, Features
from mpcache.heads.objectives import Objective
from mpcache.ranks import Ranks
from mpcache.training.network import trainable
from mpcache.training.optimiser import Optimiser

STEPS_BEFORE_CAPTURE = 3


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
        self.model, self.objective, self.config, self.precision = model, objective, config, precision
        self.optimiser = Optimiser(trainable(model), config, decay, scales_loss=precision == "fp16")
        self.device = self.optimiser.device
        self.summed_loss = torch.zeros((), device=self.device)
        self._ranks, self._parallel = ranks, ranks.data_parallel(model, self.device)

    def __call__(self, batch: Batch) -> None:
        parts, scale = batch.parts(self.config.accumulate), self.optimiser.loss_scale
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
        own = {**trainable(self.model), **dict(self.model.named_buffers())}
        return {f"model/{name}": values for name, values in own.items()} | self.optimiser.state()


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
