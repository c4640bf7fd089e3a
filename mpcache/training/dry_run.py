"""A trial pass before a long training: which parameters it reaches, and what it costs."""

from typing import NamedTuple

import torch
from torch import Tensor

from mpcache.errors import MpcacheError
from mpcache.features import BlockOutput
from mpcache.runtime import files
from mpcache.runtime.devices import backbone_batch_size, computing_in, forked_rng
from mpcache.training.network import Network, clone, trainable
from mpcache.training.stopwatch import Stopwatch
from mpcache.training.token_stores import free_host_memory

LESS_MEMORY = (
    "Use --accumulate 4, a smaller --batch-size or --img-size or, with a tuning, --grad-checkpointing."
)
SMALLEST_BATCH = 2

Inputs = Tensor | BlockOutput


class Cost(NamedTuple):
    """The seconds per image for scoring and for training."""

    scoring: float
    training: float


def dry_run(
    network: Network, in_step: Inputs, in_scoring: Inputs, batch: int, precision: str, device: torch.device
) -> Cost:
    """Time a trial step and check its memory. Freeze the parameters that the outputs do not depend on.

    The inputs are those of one image.
    """
    trial = clone(network).train()
    stopwatch = Stopwatch(device)

    def run(count: int) -> Cost:
        with stopwatch.running(), computing_in(precision, device):
            total = trial(_repeated(in_step, count)).float().sum()
        forward = stopwatch.read()
        with stopwatch.running():
            total.backward()
        return Cost(forward / count, (forward + stopwatch.read()) / count)

    def saved_bytes(count: int) -> int:
        sizes = {}

        def note(values: Tensor) -> Tensor:
            sizes[values.untyped_storage().data_ptr()] = values.untyped_storage().nbytes()
            return values.detach()

        with torch.autograd.graph.saved_tensors_hooks(note, lambda values: values):
            run(count)
        return sum(sizes.values())

    with forked_rng(device):
        if device.type == "cpu":  # the difference leaves out the weights
            _require_memory((saved_bytes(SMALLEST_BATCH + 1) - saved_bytes(SMALLEST_BATCH)) * batch, batch)
            batch = min(batch, backbone_batch_size(device))
        else:
            run(max(SMALLEST_BATCH, batch))  # the first pass at a size chooses its kernels
        cost = run(max(SMALLEST_BATCH, batch))
        if in_scoring is not in_step:
            with torch.no_grad(), stopwatch.running():
                trial(_repeated(in_scoring, batch))
            cost = cost._replace(scoring=stopwatch.read() / batch)
    for name, values in trainable(trial).items():
        network.get_parameter(name).requires_grad_(values.grad is not None)
    return cost


def _repeated(inputs: Inputs, count: int) -> Inputs:
    if isinstance(inputs, BlockOutput):
        return BlockOutput(*(values.repeat_interleave(count, 0) for values in inputs))
    return inputs.repeat_interleave(count, 0)


def _require_memory(needed: int, batch: int) -> None:
    """Refuse a step that needs more than the free memory. The system would kill it with no message."""
    if needed > (free := free_host_memory()):
        raise MpcacheError(
            f"A step of {batch:,} images needs about {files.size_text(needed)} of memory, and "
            f"{files.size_text(free)} is free. {LESS_MEMORY}"
        )
