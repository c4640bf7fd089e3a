"""A backbone's training mode. Only DropPath and a tuning's dropout change; BatchNorm stays frozen."""

from timm.layers import DropPath
from torch import nn

from mpcache.errors import MpcacheError

DROP_PATH_SLOTS = ("drop_path", "drop_path1", "drop_path2")


class TuningDropout(nn.Dropout):
    """Dropout that a tuning adds. Unlike the backbone's own dropout, it is active in training."""


def set_training(model: nn.Module, training: bool) -> None:
    for module in model.modules():
        module.training = training and isinstance(module, DropPath | TuningDropout)


def remove_drop_path(model: nn.Module) -> None:
    """Set every DropPath rate to 0. timm gives some models, such as Swin, a nonzero default."""
    for module in model.modules():
        if isinstance(module, DropPath):
            module.drop_prob = 0.0


def add_drop_path(model: nn.Module, rate: float, name: str) -> None:
    """Add stochastic depth, with rates that rise evenly from 0 in the first block to `rate` in the last."""
    blocks = [module for module in model.modules() if any(hasattr(module, s) for s in DROP_PATH_SLOTS)]
    if not blocks:
        raise MpcacheError(f"{name} has no residual branches to drop. Leave out --drop-path.")
    for depth, block in enumerate(blocks):
        share = depth / (len(blocks) - 1) if len(blocks) > 1 else 1
        for slot in DROP_PATH_SLOTS:
            if hasattr(block, slot):
                setattr(block, slot, DropPath(rate * share).eval())
