"""AdamW, with loss scaling and an average of the weights. Nothing here waits for the device."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from mpcache.training.network import BACKBONE_PREFIX
from mpcache.training.recipe import Recipe

FIRST_LOSS_SCALE = 2.0**12
LOSS_SCALE_GROWTH = 2 ** (1 / 2000)  # each good step; an overflow halves the scale and skips the step


class Optimiser:
    """Uses the functional AdamW: the first optimiser object imports the compiler, which takes seconds."""

    def __init__(self, parameters: dict[str, Tensor], recipe: Recipe, scales_loss: bool) -> None:
        self.parameters, self.recipe = parameters, recipe
        self.device = next(iter(parameters.values())).device
        self.means = {name: torch.zeros_like(values) for name, values in parameters.items()}
        self.variances = {name: torch.zeros_like(values) for name, values in parameters.items()}
        self.counts = {name: torch.zeros((), device=self.device) for name in parameters}
        self.averages = {name: values.detach().clone() for name, values in parameters.items() if recipe.ema}
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE, device=self.device) if scales_loss else None
        # Tensors, so that a CUDA graph sees them change.
        self.backbone_rate, self.head_rate = (torch.zeros((), device=self.device) for _ in range(2))
        self._groups: dict[tuple[bool, bool], list[str]] = {}
        for name, values in parameters.items():  # biases and norms do not decay
            self._groups.setdefault((name.startswith(BACKBONE_PREFIX), values.ndim > 1), []).append(name)

    def state(self) -> dict[str, Tensor]:
        tables = {"mean": self.means, "variance": self.variances, "count": self.counts, "ema": self.averages}
        state = {f"{kind}/{name}": values for kind, table in tables.items() for name, values in table.items()}
        return state if self.loss_scale is None else state | {"loss_scale": self.loss_scale}

    @torch.no_grad()
    def update(self) -> None:
        gradients = {name: p.grad for name, p in self.parameters.items() if p.grad is not None}
        overflowed = None
        if self.loss_scale is not None:
            overflowed = 1 - torch.nn.utils.get_total_norm(gradients.values()).isfinite().float()
        for (in_backbone, decays), names in self._groups.items():
            rate = self.backbone_rate if in_backbone else self.head_rate
            tables = (self.parameters, gradients, self.means, self.variances, self.counts)
            parameters, of_group, means, variances, counts = ([table[n] for n in names] for table in tables)
            adamw(
                parameters,
                of_group,
                means,
                variances,
                [],
                counts,
                fused=True,
                capturable=self.device.type == "cuda",
                grad_scale=self.loss_scale,
                found_inf=overflowed,
                amsgrad=False,
                maximize=False,
                lr=rate if self.device.type == "cuda" else rate.item(),
                beta1=self.recipe.betas[0],
                beta2=self.recipe.betas[1],
                eps=1e-8,
                weight_decay=self.recipe.weight_decay if decays else 0.0,
            )
        if self.loss_scale is not None and overflowed is not None:
            self.loss_scale.mul_(torch.where(overflowed > 0, 0.5, LOSS_SCALE_GROWTH))
        if self.averages:  # a short memory at first, or a short run would keep its initial weights
            count = next(iter(self.counts.values()))
            share = 1 - ((1 + count) / (10 + count)).clamp_max(self.recipe.ema)
            for name, average in self.averages.items():
                average.lerp_(self.parameters[name], share)
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def adopt_averages(self) -> None:
        for name, average in self.averages.items():
            self.parameters[name].copy_(average)
