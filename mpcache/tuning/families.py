"""The architectures whose blocks tunings can reach into."""

from typing import Any, NamedTuple

from timm.layers import PatchEmbed
from timm.models import beit, eva
from timm.models.convnext import ConvNeXt, ConvNeXtBlock
from timm.models.resnet import ResNet
from timm.models.swin_transformer import SwinTransformer, SwinTransformerBlock
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from mpcache.backbones.as_mlp import AsMlp, AsMlpBlock
from mpcache.backbones.checkpoints import without_classifier

VIT, EVA, BEIT, SWIN = "ViT", "EVA-02", "BEiT", "Swin"
CONVNEXT, AS_MLP, RESNET = "ConvNeXt", "AS-MLP", "ResNet"
WITH_ATTENTION = (VIT, EVA, BEIT, SWIN)
WITH_MLP = (*WITH_ATTENTION, CONVNEXT, AS_MLP)
BLOCKS = (Block, eva.EvaBlock, beit.Block, SwinTransformerBlock, ConvNeXtBlock, AsMlpBlock)
# A kind of vision transformer, with the block and the attention that tunings expect in it.
TRANSFORMERS: dict[str, tuple[type, type, type]] = {
    VIT: (VisionTransformer, Block, Attention),
    EVA: (eva.Eva, eva.EvaBlock, eva.EvaAttention),
    BEIT: (beit.Beit, beit.Block, beit.Attention),
}


def family_of(model: nn.Module) -> str | None:
    for family, (kind, block, attention) in TRANSFORMERS.items():
        if isinstance(model, kind):
            return family if _is_plain(model, block, attention) else None
    others = {SwinTransformer: SWIN, ConvNeXt: CONVNEXT, AsMlp: AS_MLP, ResNet: RESNET}
    return next((family for kind, family in others.items() if isinstance(model, kind)), None)


def _is_plain(model: Any, block: Any, attention: Any) -> bool:
    """Whether the blocks and the stem are standard. Tunings fit no other block, nor a hybrid stem."""
    blocks = [
        type(one) is block and type(one.attn) is attention and hasattr(one.mlp, "fc2") for one in model.blocks
    ]
    return type(model.patch_embed) is PatchEmbed and bool(blocks) and all(blocks)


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
