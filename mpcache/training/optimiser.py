"""AdamW, SGD or LARS, with loss scaling and an average of the weights. Nothing waits for the device."""

import torch
from torch import Tensor
from torch.optim.adamw import adamw
from torch.optim.sgd import sgd

from mpcache.config.training import OptimisationConfig
from mpcache.runs.run import BACKBONE_PREFIX
from mpcache.specs import Json

MOMENTUM = 0.9
LARS_TRUST = 0.001
FIRST_LOSS_SCALE = 2.0**12
LOSS_SCALE_GROWTH = 2 ** (1 / 2000)  # each good step; an overflow halves the scale and skips the step


def lars_reach(peak_lr: float, steps: int) -> float:
    """Estimate how many times its own size LARS can move a matrix, at a mean rate of half the peak."""
    return peak_lr / 2 * steps * LARS_TRUST / (1 - MOMENTUM)


class Optimiser:
    """Updates parameters with torch.optim's functions. Its classes take seconds to import the compiler."""

    def __init__(
        self, parameters: dict[str, Tensor], config: OptimisationConfig, decay: float, scales_loss: bool
    ) -> None:
        self.parameters = parameters
        self.config = config
        self.decay = decay
        self._is_adamw = config.optimiser in (None, "adamw")
        self.device = next(iter(parameters.values())).device
        self.means = {name: torch.zeros_like(values) for name, values in parameters.items()}
        self.variances = {name: torch.zeros_like(v) for name, v in parameters.items() if self._is_adamw}
        self.counts = {name: torch.zeros((), device=self.device) for name in parameters}
        self.averages = {name: values.detach().clone() for name, values in parameters.items() if config.ema}
        self.loss_scale = torch.full((), FIRST_LOSS_SCALE, device=self.device) if scales_loss else None
        # Tensors, so that a CUDA graph sees them change.
        self.backbone_lr = torch.zeros((), device=self.device)
        self.head_lr = torch.zeros((), device=self.device)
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
        for (in_backbone, are_matrices), names in self._groups.items():
            lr = self.backbone_lr if in_backbone else self.head_lr
            shared: Json = {
                "lr": lr if self.device.type == "cuda" else lr.item(),
                "weight_decay": self.decay if are_matrices else 0.0,
                "grad_scale": self.loss_scale,
                "found_inf": overflowed,
                "fused": True,
                "maximize": False,
            }
            tables = (self.parameters, gradients, self.means, self.counts)
            parameters, of_group, means, counts = ([table[n] for n in names] for table in tables)
            if self._is_adamw:
                adamw(
                    parameters,
                    of_group,
                    means,
                    [self.variances[name] for name in names],
                    [],
                    counts,
                    capturable=self.device.type == "cuda",
                    amsgrad=False,
                    beta1=self.config.betas[0],
                    beta2=self.config.betas[1],
                    eps=1e-8,
                    **shared,
                )
                continue
            if self.config.optimiser == "lars" and are_matrices:
                of_group = list(map(self._lars_direction, parameters, of_group))
                shared |= {"weight_decay": 0.0, "grad_scale": None}
            sgd(parameters, of_group, [*means], momentum=MOMENTUM, dampening=0.0, nesterov=False, **shared)
            for count in counts:
                count += 1
        if self.loss_scale is not None and overflowed is not None:
            self.loss_scale.mul_(torch.where(overflowed > 0, 0.5, LOSS_SCALE_GROWTH))
        if self.averages:  # a short memory at first, or a short run would keep its initial weights
            count = next(iter(self.counts.values()))
            weight = 1 - ((1 + count) / (10 + count)).clamp_max(self.config.ema)
            for name, average in self.averages.items():
                average.lerp_(self.parameters[name], weight)
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def adopt_averages(self) -> None:
        for name, average in self.averages.items():
            self.parameters[name].copy_(average)

    def _lars_direction(self, weights: Tensor, gradient: Tensor) -> Tensor:
        unscaled = gradient if self.loss_scale is None else gradient / self.loss_scale
        direction = unscaled + self.decay * weights
        size = weights.norm()
        length = direction.norm()
        return direction * torch.where((size > 0) & (length > 0), LARS_TRUST * size / length, 1.0)
