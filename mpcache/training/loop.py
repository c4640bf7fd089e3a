"""The one training loop. It trains a model for each learning rate, all on the same batches."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import nn

from mpcache.allocator import keep_freed_memory
from mpcache.errors import MpcacheError
from mpcache.progress import log, progress
from mpcache.ranks import Ranks
from mpcache.training.recipe import Recipe
from mpcache.training.sources import FeatureSource
from mpcache.training.step import GraphedStep, Step

Model = TypeVar("Model", bound=nn.Module)


class Trained(NamedTuple, Generic[Model]):
    model: Model
    learning_rate: float
    losses: list[float]  # the mean training loss of each epoch


def train(
    model: Model, source: FeatureSource, recipe: Recipe, *, seed: int, precision: str, ranks: Ranks
) -> list[Trained[Model]]:
    """Trained copies of the model, but for those that diverged."""
    keep_freed_memory()
    device, average = source.device, ranks.averager(source.device)
    step_type = GraphedStep if device.type == "cuda" and ranks.count == 1 else Step
    live = [Trained(copy.deepcopy(model).to(device).train(), rate, []) for rate in recipe.learning_rates]
    steps = [step_type(trained.model, recipe, precision, average) for trained in live]
    random = np.random.default_rng(seed)
    batches = math.ceil(len(source) / recipe.batch_size)
    with _repeatable_kernels(), progress("Training", recipe.epochs * batches * recipe.batch_size) as advance:
        for epoch in range(recipe.epochs):
            for index, batch in enumerate(source.shuffled(recipe.batch_size, recipe.train_tokens, random)):
                factor = recipe.rate_factor(epoch * batches + index, recipe.epochs * batches)
                for trained, step in zip(live, steps, strict=True):
                    step.rate.fill_(trained.learning_rate * factor)
                    step(*batch.features, batch.labels)
                advance(recipe.batch_size)
            for trained, step in zip(live, steps, strict=True):
                trained.losses.append(average([step.summed_loss])[0].item() / batches)
                step.summed_loss.zero_()
            finite = [_is_finite(trained) for trained in live]
            if not any(finite):
                raise MpcacheError(f"The loss is not finite in epoch {epoch + 1}. Use a lower --lr.")
            for trained in compress(live, [not is_finite for is_finite in finite]):
                log.warning("The learning rate %g diverged and is dropped.", trained.learning_rate)
            live, steps = list(compress(live, finite)), list(compress(steps, finite))
    for trained in live:
        trained.model.eval()
    return live


def _is_finite(trained: Trained[Model]) -> bool:
    total = torch.stack([parameter.detach().sum() for parameter in trained.model.parameters()]).sum()
    return math.isfinite(trained.losses[-1] + total.item())


@contextmanager
def _repeatable_kernels() -> Iterator[None]:
    """cuDNN's default gradients add in a varying order, so the same seed would not give the same run."""
    before = torch.backends.cudnn.deterministic
    torch.backends.cudnn.deterministic = True
    try:
        yield
    finally:
        torch.backends.cudnn.deterministic = before
