"""A run's head as a module again."""

import torch

from mpcache.errors import MpcacheError, require_choice
from mpcache.heads import HEADS
from mpcache.heads.head import Head
from mpcache.training.runs import Run


def restore_head(run: Run) -> Head:
    require_choice("head", run.head, HEADS)
    try:
        with torch.random.fork_rng(devices=[]):
            head = HEADS[run.head](run.shape, len(run.classes), **run.head_options)
        head.load_state_dict({name: torch.tensor(values) for name, values in run.weights.items()})
    except (RuntimeError, TypeError) as error:
        raise MpcacheError(f"The run's run.json does not fit its weights. Was it edited? {error}") from None
    return head.requires_grad_(False).eval()
