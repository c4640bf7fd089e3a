"""What the rest of mpcache expects of a tuning, and the architectures that tunings can reach into."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from timm.layers import PatchEmbed
from timm.models import beit, eva
from timm.models.convnext import ConvNeXt, ConvNeXtBlock
from timm.models.resnet import ResNet
from timm.models.swin_transformer import SwinTransformer, SwinTransformerBlock
from timm.models.vision_transformer import Attention, Block, VisionTransformer
from torch import Tensor, nn

from mpcache.backbones.as_mlp import AsMlp, AsMlpBlock
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.checkpoints import without_classifier

VIT = "ViT"
EVA = "EVA-02"
BEIT = "BEiT"
SWIN = "Swin"
CONVNEXT = "ConvNeXt"
AS_MLP = "AS-MLP"
RESNET = "ResNet"
WITH_ATTENTION = (VIT, EVA, BEIT, SWIN)
WITH_MLP = (*WITH_ATTENTION, CONVNEXT, AS_MLP)
BLOCKS = (Block, eva.EvaBlock, beit.Block, SwinTransformerBlock, ConvNeXtBlock, AsMlpBlock)
# A kind of vision transformer, with the block and the attention that tunings expect in it.
TRANSFORMERS: dict[str, tuple[type, type, type]] = {
    VIT: (VisionTransformer, Block, Attention),
    EVA: (eva.Eva, eva.EvaBlock, eva.EvaAttention),
    BEIT: (beit.Beit, beit.Block, beit.Attention),
}


def find_family(model: nn.Module) -> str | None:
    for family, (kind, block, attention) in TRANSFORMERS.items():
        if isinstance(model, kind):
            return family if _is_plain(model, block, attention) else None
    others = {SwinTransformer: SWIN, ConvNeXt: CONVNEXT, AsMlp: AS_MLP, ResNet: RESNET}
    return next((family for kind, family in others.items() if isinstance(model, kind)), None)


def _is_plain(model: Any, block: Any, attention: Any) -> bool:
    """Whether the blocks and the stem are standard. Tunings fit no other block, nor a hybrid stem."""
    if type(model.patch_embed) is not PatchEmbed or not model.blocks:
        return False
    return all(type(b) is block and type(b.attn) is attention and hasattr(b.mlp, "fc2") for b in model.blocks)


class Site(NamedTuple):
    """A block that a tuning can change, with the width and layout of its MLP's input and output."""

    block: Any
    width: int
    channels_first: bool


def find_sites(model: nn.Module) -> list[Site]:
    blocks: list[Any] = [module for module in model.modules() if isinstance(module, BLOCKS)]
    return [Site(block, block.mlp.fc2.weight.shape[0], block.mlp.fc2.weight.ndim == 4) for block in blocks]


def feature_parameters(model: nn.Module) -> dict[str, Tensor]:
    """Return all parameters except those of the model's own classifier."""
    return without_classifier(dict(model.named_parameters()), model)


class PerToken(nn.Linear):
    """A linear layer over the channels, whether they are the first axis of a map or the last."""

    def __init__(self, inputs: int, outputs: int, channels_first: bool, bias: bool = True) -> None:
        super().__init__(inputs, outputs, bias)
        self.channels_first = channels_first

    def forward(self, input: Tensor) -> Tensor:
        if self.channels_first:
            return super().forward(input.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        return super().forward(input)

    def zeroed(self) -> "PerToken":
        for parameter in self.parameters():
            nn.init.zeros_(parameter)
        return self


class Start(Enum):
    FRESH = auto()  # as its paper initialises it
    NEUTRAL = auto()  # changing no feature, if the method has such a state
    STORED = auto()  # a run's values are about to be loaded


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Base class of tunings. Its fields are the options that a run stores and TuningOptions declares."""

    families: ClassVar[tuple[str, ...] | None] = None  # None: any backbone
    families_from_block: ClassVar[tuple[str, ...] | None] = None  # a further limit, with --from-block
    takes_text: ClassVar[bool] = False  # whether it also works on a text encoder
    can_drop_tokens: ClassVar[bool] = True  # whether a step can take a sample of a cached block's tokens
    learning_rate: ClassVar[float]

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        """Change a frozen backbone in place, and return the module that now turns images into Features."""
        raise NotImplementedError
