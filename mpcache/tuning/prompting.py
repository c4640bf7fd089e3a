"""Tunings that learn prompts, for images and for text."""

from dataclasses import dataclass
from typing import ClassVar

from torch import nn

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.prompts import DROPOUT, AttentionPrompting, VisualPrompts
from mpcache.errors import MpcacheError
from mpcache.tuning.prompted_models import PromptedSwin, PromptedVit, use_mae_read_out
from mpcache.tuning.tuning import SWIN, VIT, Start, Tuning, find_family, find_sites

TEXT_ENCODERS = ("BERT", "RoBERTa")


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
        is_vit = find_family(model) == VIT
        if self.read_out == "mae":
            if not is_vit:
                raise MpcacheError(f"--read-out mae is for a ViT, and {backbone.spec.name} is not one.")
            use_mae_read_out(model)
        if backbone.spec.reads_text:
            model.add_prompts(self.prompts, self.is_deep, self.attention_prompting())
            return backbone
        widths = [site.width for site in find_sites(model)]
        patch = getattr(model.patch_embed, "patch_size", (16, 16))
        prompts = VisualPrompts(self.prompts, widths if self.is_deep else widths[:1], 3 * patch[0] * patch[1])
        backbone.model = (PromptedVit if is_vit else PromptedSwin)(model, prompts, self.attention_prompting())
        return backbone


@dataclass(frozen=True, kw_only=True)
class VptShallow(VptDeep):
    """Visual prompt tuning (Jia et al., ECCV 2022): learned tokens before the first block, or before each."""

    is_deep = False

    prompts: int = 50


@dataclass(frozen=True, kw_only=True)
class E2vpt(VptDeep):
    """E²VPT (Han et al., ICCV 2023): VPT-deep with key-value prompts in every attention."""

    kv_prompts: int = 5
    kv_strategy: str = "D"
    kv_separate: bool = False
    kv_place: str = "before"
    kv_init: str = "he"

    def attention_prompting(self) -> AttentionPrompting:
        return AttentionPrompting(
            length=self.kv_prompts,
            strategy=self.kv_strategy,
            separate=self.kv_separate,
            place=self.kv_place,
            initialisation=self.kv_init,
        )


@dataclass(frozen=True, kw_only=True)
class PromptTuning(VptShallow):
    """Prompt tuning (Lester et al., 2021): learned tokens in the input alone."""

    families = TEXT_ENCODERS

    prompts: int = 20


@dataclass(frozen=True, kw_only=True)
class PTuningV2(Tuning):
    """P-Tuning v2 (Liu et al., 2022): separate prefixes for the keys and the values of every attention."""

    families = TEXT_ENCODERS
    takes_text = True
    learning_rate = 1e-2

    kv_prompts: int = 20

    def apply(self, backbone: Backbone, start: Start) -> nn.Module:
        backbone.model.add_prompts(
            0, False, AttentionPrompting(length=self.kv_prompts, separate=True, dropout=DROPOUT)
        )
        return backbone
