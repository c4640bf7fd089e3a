"""The architectures whose blocks tunings can reach into."""

from typing import Any, NamedTuple

from timm.layers import PatchEmbed
from timm.models.convnext import ConvNeXt, ConvNeXtBlock
from timm.models.resnet import ResNet
from timm.models.swin_transformer import SwinTransformer, SwinTransformerBlock
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from mpcache.backbones.as_mlp import AsMlp, AsMlpBlock
from mpcache.backbones.checkpoints import without_classifier

VIT, SWIN, CONVNEXT, AS_MLP, RESNET = "ViT", "Swin", "ConvNeXt", "AS-MLP", "ResNet"
WITH_ATTENTION = (VIT, SWIN)
WITH_MLP = (VIT, SWIN, CONVNEXT, AS_MLP)
BLOCKS = (Block, SwinTransformerBlock, ConvNeXtBlock, AsMlpBlock)


def family_of(model: nn.Module) -> str | None:
    if isinstance(model, VisionTransformer):
        return VIT if _is_plain(model) else None
    others = {SwinTransformer: SWIN, ConvNeXt: CONVNEXT, AsMlp: AS_MLP, ResNet: RESNET}
    return next((family for kind, family in others.items() if isinstance(model, kind)), None)


def _is_plain(vit: Any) -> bool:
    """Whether the ViT's blocks and stem are standard. Tunings fit no other block, nor a hybrid stem."""
    blocks = [
        type(block) is Block and type(block.attn) is Attention and hasattr(block.mlp, "fc2")
        for block in vit.blocks
    ]
    return type(vit.patch_embed) is PatchEmbed and bool(blocks) and all(blocks)


class Site(NamedTuple):
    """A block that a tuning can change, with the width and layout of its MLP's input and output."""

    block: Any
    width: int
    channels_first: bool


def sites_of(model: nn.Module) -> list[Site]:
    blocks: list[Any] = [module for module in model.modules() if isinstance(module, BLOCKS)]
    return [Site(block, block.mlp.fc2.weight.shape[0], block.mlp.fc2.weight.ndim == 4) for block in blocks]


def feature_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return all parameters except those of the model's own classifier."""
    return without_classifier(dict(model.named_parameters()), model)
