"""What a run's whole model would cost to serve: its size, and its time for one image."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from mpcache.errors import MpcacheError
from mpcache.runs.restoring import restore_features, restore_head
from mpcache.runs.run import Run
from mpcache.runtime.progress import log
from mpcache.training.stopwatch import Stopwatch

TIMED_PASSES = 5


def fastest_pass(model: nn.Module, inputs: Any, passes: int, device: torch.device) -> float:
    """In seconds. The fastest counts, since other work on the machine only ever adds time."""
    stopwatch = Stopwatch(device)
    seconds = []
    for _ in range(passes):
        with stopwatch.running():
            model(inputs)
        seconds.append(stopwatch.read())
    return min(seconds)


class _Measured(NamedTuple):
    outputs: Any
    size: int
    seconds: float


class ServingCosts:
    """Measures runs in float32 PyTorch, since exporting each would take longer than training it."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._backbones: dict[str, _Measured | None] = {}

    def measure(self, run: Run) -> None:
        """Add the costs to the run's record, unless its backbone cannot be loaded here."""
        key = repr((run.backbone.fingerprint(), run.blocks, run.tuning, run.tuning_options, run.from_block))
        if key not in self._backbones:
            self._backbones[key] = self._measure_backbone(run)
        if backbone := self._backbones[key]:
            head = self._measure(restore_head(run), backbone.outputs)
            run.record.model_bytes = backbone.size + head.size
            run.record.latency_ms = 1000 * (backbone.seconds + head.seconds)

    def _measure_backbone(self, run: Run) -> _Measured | None:
        shape = run.backbone.preprocessing.shape
        try:
            backbone = restore_features(run)
        except MpcacheError as error:  # a cache can be used where its backbone cannot be fetched
            log.warning("Size and latency are left out. %s", error)
            return None
        return self._measure(backbone, torch.zeros(1, *shape, dtype=torch.uint8, device=self.device))

    @torch.no_grad()
    def _measure(self, model: nn.Module, inputs: Any) -> _Measured:
        model.to(self.device)
        with _TensorsInUse() as used:
            outputs = model(inputs)
        weights = [*model.parameters(), *model.buffers()]
        size = sum(weight.nbytes for weight in weights if id(weight) in used.ids)
        return _Measured(outputs, size, fastest_pass(model, inputs, TIMED_PASSES, self.device))


class _TensorsInUse(TorchFunctionMode):
    """Notes the tensors that operations take. As in an export, weights that none takes do not count."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        self.ids.update(id(leaf) for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        return func(*args, **(kwargs or {}))
