"""Visual prompt tuning (Jia et al., ECCV 2022): learned tokens before the first block, or before each."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from mpcache.backbones.backbone import Backbone
from mpcache.errors import MpcacheError
from mpcache.tuning.families import SWIN, VIT, family_of, sites_of
from mpcache.tuning.prompts.attention import AttentionPrompting
from mpcache.tuning.prompts.swin import PromptedSwin
from mpcache.tuning.prompts.visual import VisualPrompts
from mpcache.tuning.prompts.vit import PromptedVit, use_mae_read_out
from mpcache.tuning.tuning import Start, Tuning


@dataclass(frozen=True, kw_only=True)
class VptDeep(Tuning):
    families = (VIT, SWIN)
    families_from_block = (VIT,)
    takes_text = True
    can_drop_tokens = False
    learning_rate = 1e-2
    is_deep: ClassVar[bool] = True

    prompts: int = 10
    read_out: str = "own"

    def attention_prompting(self) -> AttentionPrompting:
        return AttentionPrompting(length=0)

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        model = backbone.model
        is_vit = family_of(model) == VIT
        if self.read_out == "mae":
            if not is_vit:
                raise MpcacheError(f"--read-out mae is for a ViT, and {backbone.spec.name} is not one.")
            use_mae_read_out(model)
        if backbone.spec.reads_text:
            model.add_prompts(self.prompts, self.is_deep, self.attention_prompting())
            return backbone
        widths = [site.width for site in sites_of(model)]
        patch = getattr(model.patch_embed, "patch_size", (16, 16))
        prompts = VisualPrompts(self.prompts, widths if self.is_deep else widths[:1], 3 * patch[0] * patch[1])
        backbone.model = (PromptedVit if is_vit else PromptedSwin)(model, prompts, self.attention_prompting())
        return backbone


@dataclass(frozen=True, kw_only=True)
class VptShallow(VptDeep):
    is_deep = False

    prompts: int = 50
