"""Rebuilding a run's head and backbone as PyTorch modules."""

import copy
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from mpcache.errors import MpcacheError, shortlist
from mpcache.features import Projection
from mpcache.heads.building import build_head
from mpcache.heads.head import CalibratedHead
from mpcache.metrics.novelty import Novelty
from mpcache.runs.run import BACKBONE_PREFIX, Run
from mpcache.specs import TextSpec, require_blocks

if TYPE_CHECKING:
    from mpcache.backbones.backbone import Backbone
    from mpcache.tuning.tuned import Tuned

MISFIT = "The run's run.json does not fit its weights. Was it edited?"


def restore_head(run: Run) -> CalibratedHead:
    names = [name for name in run.weights if not name.startswith(BACKBONE_PREFIX)]
    state = {name: torch.tensor(run.weights[name]) for name in names}
    try:
        head = build_head(
            run.head, run.shape.projected() if run.bases else run.shape, len(run.classes), run.head_options
        )
        head.load_state_dict(state)
    except (LookupError, RuntimeError, TypeError) as error:
        raise MpcacheError(f"{MISFIT} {error}") from None
    projection = Projection([basis.axes for basis in run.bases]) if run.bases else None
    return CalibratedHead(head, run.serving, projection).requires_grad_(False).eval()


def restore_novelty(run: Run) -> Novelty:
    return Novelty.from_arrays(run.novelty)


def restore_frozen_backbone(run: Run) -> "Backbone":
    """Rebuild the pretrained backbone. Its hash is checked."""
    # Imported here, so that evaluating a cache does not import timm.
    from mpcache.backbones.loading import restore_backbone
    from mpcache.backbones.text_encoder import restore_text_backbone

    if isinstance(run.backbone, TextSpec):
        return restore_text_backbone(run.backbone, run.embedded_backbone)
    return restore_backbone(run.backbone, run.embedded_backbone)


def restore_features(run: Run, backbone: "Backbone | None" = None) -> nn.Module:
    """Rebuild what gives the head its Features. A tuning changes the frozen `backbone`, if that is given."""
    from mpcache.backbones.backbone import MiddleBlocks
    from mpcache.tuning.tuned import Tuned, tuning_named
    from mpcache.tuning.tuning import Start

    backbone = backbone or restore_frozen_backbone(run)
    require_blocks(run.blocks, len(backbone.blocks) if run.blocks else 0, run.backbone.name)
    tuned: Any = None
    if run.tuning:
        tuning = tuning_named(run.tuning, run.tuning_options)
        with torch.random.fork_rng(devices=[]):
            tuned = Tuned(
                copy.deepcopy(backbone) if run.blocks else backbone, tuning, Start.STORED, run.from_block
            )
        load_tuning(run, tuned)
        tuned = tuned.folded()
    if not run.blocks:
        return tuned or backbone
    return MiddleBlocks(backbone, run.blocks, run.shape.tokens, tuned and tuned.later, run.from_block).eval()


@torch.no_grad()
def load_tuning(run: Run, tuned: "Tuned") -> None:
    """Load the run's tuned weights. Those that the head does not depend on are listed, but not stored."""
    state = {BACKBONE_PREFIX + name: values for name, values in tuned.own_state().items()}
    stored = {name: values for name, values in run.weights.items() if name.startswith(BACKBONE_PREFIX)}
    odd = state.keys() ^ (stored.keys() | {BACKBONE_PREFIX + name for name in run.unreached})
    odd = odd or {name for name, values in stored.items() if state[name].shape != values.shape}
    if odd:
        raise MpcacheError(f"{MISFIT} These differ: {shortlist(sorted(odd))}.")
    for name, values in stored.items():
        state[name].copy_(torch.tensor(values))
