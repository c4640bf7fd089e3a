"""What choices on validation data minimise: the cross-entropy at the best temperature.

Accuracy on a few hundred images is too noisy to choose by. This uses every image's margin, and does not
reward or punish mere confidence.
"""

import numpy as np
import torch
from torch import Tensor

INVERSE_TEMPERATURES = tuple(2 ** (step / 2) for step in range(-4, 7))


def losses_by_temperature(logits: Tensor, labels: Tensor) -> np.ndarray:
    """Logits [..., images, classes] → summed losses [..., temperatures]. Add batches, then take the least."""
    images = torch.arange(len(labels), device=labels.device)
    losses = [
        -(logits * scale).log_softmax(-1)[..., images, labels].sum(-1) for scale in INVERSE_TEMPERATURES
    ]
    return torch.stack(losses, dim=-1).cpu().numpy().astype(np.float64)
