"""Rewriting a model's modules, with the same outputs, so that its target runs it faster.

In float32 on a CPU, ONNX Runtime's convolutions are faster than its matrix products, and its fused attention
gains nothing. On a GPU it is the reverse: cuDNN plans each convolution anew for each batch size.
"""

from typing import Any

import timm.layers
import torch
from timm.models.vision_transformer import Block, VisionTransformer
from torch import Tensor, nn

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.transformers_library import LibraryModel
from mpcache.export.operators import convolved_attention, convolved_mlp, fused_attention, split_attention
from mpcache.export.targets import FOR_CPU, FOR_CUDA
from mpcache.heads.mp import StridedConv


@torch.no_grad()
def streamline(model: nn.Module, target: str, is_float32: bool) -> None:
    """Rewrite the model in place, for export only. Parts that a tuning has changed stay as they are."""
    with_convolutions = target == FOR_CPU and is_float32
    for module in list(model.modules()):
        if isinstance(module, Backbone) and type(module.model) is VisionTransformer:
            for block in module.model.blocks:
                if type(block) is Block:
                    _streamline_block(block, with_convolutions, is_fused=target == FOR_CUDA)
    if target == FOR_CUDA:
        _prepare_for_cuda(model)


def _prepare_for_cuda(model: nn.Module) -> None:
    """Send all attention through PyTorch's one function, and take the convolutions out of the heads."""
    for name, module in list(model.named_modules()):
        if isinstance(module, StridedConv):
            model.set_submodule(name, _SlicedConv(module))
        elif isinstance(module, LibraryModel) and module.model._supports_sdpa:
            module.model.set_attn_implementation("sdpa")
        elif hasattr(module, "fused_attn"):  # timm leaves it off in some models, such as Swin
            vars(module)["fused_attn"] = True


def _streamline_block(block: Any, with_convolutions: bool, is_fused: bool) -> None:
    if _is_plain_attention(block.attn):
        block.ls1 = _folded_scale(block.ls1, block.attn.proj)
        block.attn = _SplitAttention(block.attn, with_convolutions, is_fused)
    mlp = block.mlp
    if type(mlp) is timm.layers.Mlp and type(mlp.fc2) is nn.Linear:
        block.ls2 = _folded_scale(block.ls2, mlp.fc2)
        is_plain = _is_exact_gelu(mlp.act) and type(mlp.norm) is nn.Identity
        if with_convolutions and is_plain and _are_biased_linears(mlp.fc1, mlp.fc2):
            block.mlp = _ConvolutionalMlp(mlp)


def _are_biased_linears(*layers: nn.Module) -> bool:
    return all(type(layer) is nn.Linear and layer.bias is not None for layer in layers)


def _is_exact_gelu(module: nn.Module) -> bool:
    return type(module) in (nn.GELU, timm.layers.GELU) and getattr(module, "approximate", "none") == "none"


def _is_plain_attention(attention: Any) -> bool:
    others = (type(layer) for name, layer in attention.named_children() if name not in ("qkv", "proj"))
    return (
        type(attention) is timm.layers.Attention
        and _are_biased_linears(attention.qkv, attention.proj)
        and attention.proj.in_features == attention.qkv.in_features
        and set(others) <= {nn.Identity, nn.Dropout}
    )


def _folded_scale(scale: nn.Module, layer: nn.Linear) -> nn.Module:
    """Move a LayerScale into the layer before it, and return what takes its place."""
    if type(scale) is not timm.layers.LayerScale:
        return scale
    layer.weight.mul_(scale.gamma[:, None])
    if layer.bias is not None:
        layer.bias.mul_(scale.gamma)
    return nn.Identity()


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _kernel(weight: Tensor) -> Tensor:
    return weight[:, :, None, None].clone()


class _SlicedConv(nn.Module):
    """A head's small convolution, as a matrix product with nine shifted slices of its input."""

    def __init__(self, convolution: StridedConv) -> None:
        super().__init__()
        self.weight = _frozen(convolution.weight.permute(0, 2, 3, 1).flatten(1))

    def forward(self, maps: Tensor) -> Tensor:
        side = StridedConv.output_side(maps.shape[2])
        spans = [slice(start, start + 2 * side - 1, 2) for start in range(3)]
        taps = torch.cat([maps[:, :, rows, columns] for rows in spans for columns in spans], dim=1)
        return (self.weight @ taps.flatten(2)).unflatten(2, (side, side))


class _ConvolutionalMlp(nn.Module):
    def __init__(self, mlp: Any) -> None:
        super().__init__()
        self.first = _frozen(_kernel(mlp.fc1.weight))
        self.second = _frozen(_kernel(mlp.fc2.weight))
        self.first_bias = mlp.fc1.bias
        self.second_bias = mlp.fc2.bias

    def forward(self, tokens: Tensor) -> Tensor:
        return convolved_mlp(tokens, self.first, self.first_bias, self.second, self.second_bias)


class _SplitAttention(nn.Module):
    """Attention with three projections, which saves cutting up a joint one.

    The queries' weights take the scale. The keys' bias goes, since softmax ignores it. The values' bias
    moves to the output, since attention weights sum to one.
    """

    def __init__(self, attention: Any, with_convolutions: bool, is_fused: bool) -> None:
        super().__init__()
        self.is_fused = is_fused
        self.heads = attention.num_heads
        self.proj = attention.proj
        self.output = _frozen(_kernel(self.proj.weight)) if with_convolutions else None
        query, key, value = (
            _kernel(weight) if with_convolutions else weight.T.contiguous()
            for weight in attention.qkv.weight.chunk(3)
        )
        query_bias, _, value_bias = attention.qkv.bias.chunk(3)
        self.query = _frozen(query * attention.scale)
        self.query_bias = _frozen(query_bias * attention.scale)
        self.key = _frozen(key)
        self.value = _frozen(value)
        self.proj.bias.copy_(self.proj(value_bias))

    def forward(self, tokens: Tensor, **no_mask: object) -> Tensor:
        weights = (self.query, self.query_bias, self.key, self.value)
        if self.output is not None:
            return convolved_attention(tokens, *weights, self.output, self.proj.bias, self.heads)
        if self.is_fused:
            queries = tokens @ self.query + self.query_bias
            return self.proj(
                fused_attention(queries, tokens @ self.key, tokens @ self.value, self.heads, 1.0)
            )
        return self.proj(split_attention(tokens, *weights, self.heads))
