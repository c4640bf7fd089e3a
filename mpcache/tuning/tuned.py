"""A backbone with a tuning applied."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone, CutBackbone, require_later_blocks
from mpcache.backbones.prompts import Foldable
from mpcache.config.training import TuningOptions
from mpcache.errors import MpcacheError, require_choice, require_known_options
from mpcache.features import BlockOutput, Features
from mpcache.specs import Json
from mpcache.tuning import TUNINGS
from mpcache.tuning.tuning import BEIT, EVA, Start, Tuning, find_family


def tuning_named(name: str, options: Json) -> Tuning:
    require_choice("tuning", name, TUNINGS)
    require_known_options(f"--tune {name}", options, [field.name for field in fields(TUNINGS[name])])
    TuningOptions.build(options)  # checks the values, which may come from an edited run
    return TUNINGS[name](**options)


def supported_tunings(backbone: Backbone) -> list[str]:
    family = find_family(backbone.model)
    return [name for name, kind in TUNINGS.items() if kind.families is None or family in kind.families]


def require_supported(name: str, backbone: Backbone, from_block: int | None = None) -> None:
    family = find_family(backbone.model)
    supported = supported_tunings(backbone)
    if name not in supported:
        raise MpcacheError(
            f"--tune {name} works on {', '.join(TUNINGS[name].families or ())}, and not on "
            f"{backbone.spec.name}. That backbone supports: {', '.join(supported)}."
        )
    if from_block:
        require_later_blocks(backbone, from_block)
        families = TUNINGS[name].families_from_block
        if families is not None and family not in families:
            raise MpcacheError(
                f"--tune {name} cannot start at a middle block of {backbone.spec.name}. Leave out "
                "--from-block, or use --tune ssf."
            )


class Tuned(nn.Module):
    """A tuned backbone, from uint8 images to Features. It modifies the backbone that it is given.

    With `from_block`, only the blocks after that one are tuned, and its output can stand in for the images.
    """

    def __init__(
        self, backbone: Backbone, tuning: Tuning, start: Start, from_block: int | None = None
    ) -> None:
        super().__init__()
        cut = CutBackbone(backbone, from_block) if from_block else None
        self.has_joined_projections = bool(tuning.families) and find_family(backbone.model) in (EVA, BEIT)
        if self.has_joined_projections:
            _join_projections(backbone.model)
        frozen = list((cut or backbone).buffers())
        applied = tuning.apply(backbone, start)
        self.inner = cut or applied
        stored = self.inner.state_dict().keys()
        self._own_buffers = [
            name
            for name, buffer in self.inner.named_buffers()
            if name in stored and not any(buffer is old for old in frozen)
        ]
        self._offered = list(self.own_state())
        self.eval()

    def forward(self, inputs: Tensor | BlockOutput) -> Features:
        return self.inner(inputs)

    def own_state(self) -> dict[str, Tensor]:
        """Return the trainable parameters and the buffers that the tuning added."""
        trained = {name: values for name, values in self.inner.named_parameters() if values.requires_grad}
        return {**trained, **{name: self.inner.get_buffer(name) for name in self._own_buffers}}

    def unreached(self) -> list[str]:
        """The tuning's parameters that have since been frozen, because the head does not depend on them."""
        return sorted(set(self._offered) - self.own_state().keys())

    @torch.no_grad()
    def folded(self) -> nn.Module:
        """Fold the tuning into an equivalent model for inference. This object is unusable afterwards."""
        for name, module in list(self.inner.named_modules()):
            if isinstance(module, Foldable):
                self.inner.set_submodule(name, module.folded())
        return self.inner.requires_grad_(False).eval()


def _join_projections(model: Any) -> None:
    """Give each attention of an EVA-02 or BEiT one `qkv` layer, as a ViT has, so that tunings fit.

    These models bypass their `qkv` layer to leave out the keys' bias, or have three layers in its place.
    """
    for block in model.blocks:
        attention = block.attn
        if attention.qkv is None:
            layers = [attention.q_proj, attention.k_proj, attention.v_proj]
            biases = [
                layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias
                for layer in layers
            ]
            attention.qkv = _frozen_linear(torch.cat([layer.weight for layer in layers]), torch.cat(biases))
            attention.q_proj = attention.k_proj = attention.v_proj = None
        elif attention.q_bias is not None:
            bias = torch.cat([attention.q_bias, attention.k_bias, attention.v_bias])
            attention.qkv = _frozen_linear(attention.qkv.weight, bias)
            attention.q_bias = attention.k_bias = attention.v_bias = None


def _frozen_linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    layer = nn.Linear(weight.shape[1], weight.shape[0], device="meta")
    layer.weight, layer.bias = (nn.Parameter(values, requires_grad=False) for values in (weight, bias))
    return layer
