"""One head's forward pass, backward pass and AdamW update, with nothing that waits for the device."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim.adamw import adamw

from mpcache.devices import computing_in
from mpcache.features import Features
from mpcache.training.recipe import Recipe

STEPS_BEFORE_CAPTURE = 3

Averager = Callable[[list[Tensor]], list[Tensor]]


class Step:
    """Uses the functional AdamW: the first optimiser object imports the compiler, which takes seconds."""

    def __init__(self, model: nn.Module, recipe: Recipe, precision: str, average: Averager) -> None:
        self.model, self.recipe, self.precision, self.average = model, recipe, precision, average
        self.parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self.device = self.parameters[0].device
        self.means = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.variances = [torch.zeros_like(parameter) for parameter in self.parameters]
        self.counts = [torch.zeros((), device=self.device) for _ in self.parameters]
        self.rate = torch.zeros((), device=self.device)  # a tensor, so that a CUDA graph sees it change
        self.summed_loss = torch.zeros((), device=self.device)

    def __call__(self, summary: Tensor, tokens: Tensor, labels: Tensor) -> None:
        with computing_in(self.precision, self.device):
            logits = self.model(Features(summary, tokens))
        loss = F.cross_entropy(logits.float(), labels, label_smoothing=self.recipe.label_smoothing)
        gradients = self.average([g.contiguous() for g in torch.autograd.grad(loss, self.parameters)])
        with torch.no_grad():
            self.summed_loss += loss
            for decays in (True, False):  # biases and norms do not decay
                chosen = [i for i, parameter in enumerate(self.parameters) if (parameter.ndim > 1) == decays]
                adamw(
                    [self.parameters[i] for i in chosen],
                    [gradients[i] for i in chosen],
                    [self.means[i] for i in chosen],
                    [self.variances[i] for i in chosen],
                    [],
                    [self.counts[i] for i in chosen],
                    fused=True,
                    capturable=self.device.type == "cuda",
                    amsgrad=False,
                    maximize=False,
                    lr=self.rate if self.device.type == "cuda" else self.rate.item(),
                    beta1=self.recipe.betas[0],
                    beta2=self.recipe.betas[1],
                    eps=1e-8,
                    weight_decay=self.recipe.weight_decay if decays else 0.0,
                )


class GraphedStep(Step):
    """A head's step is a hundred tiny kernels, so launching them costs more than running them.

    The first steps run as usual, on a side stream as capture requires; later ones replay a CUDA graph.
    All batches must have one shape.
    """

    def __init__(self, model: nn.Module, recipe: Recipe, precision: str, average: Averager) -> None:
        super().__init__(model, recipe, precision, average)
        self._stream = torch.cuda.Stream(self.device)
        self._graph = torch.cuda.CUDAGraph()
        self._inputs: list[Tensor] = []
        self._calls = 0

    def __call__(self, summary: Tensor, tokens: Tensor, labels: Tensor) -> None:
        self._calls += 1
        if not self._inputs:
            self._inputs = [torch.empty_like(values) for values in (summary, tokens, labels)]
        for fixed, values in zip(self._inputs, (summary, tokens, labels), strict=True):
            fixed.copy_(values)
        if self._calls <= STEPS_BEFORE_CAPTURE:
            main = torch.cuda.current_stream(self.device)
            self._stream.wait_stream(main)
            with torch.cuda.stream(self._stream):
                super().__call__(*self._inputs)
            main.wait_stream(self._stream)
            return
        if self._calls == STEPS_BEFORE_CAPTURE + 1:
            # thread_local lets the thread that prefetches tokens go on using CUDA during the capture.
            with torch.cuda.graph(self._graph, stream=self._stream, capture_error_mode="thread_local"):
                super().__call__(*self._inputs)
        self._graph.replay()
