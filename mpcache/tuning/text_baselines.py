"""The E²VPT paper's baselines for text."""

from dataclasses import dataclass

from torch import nn

from mpcache.backbones.backbone import Backbone
from mpcache.tuning.prompts.attention import AttentionPrompting
from mpcache.tuning.prompts.visual import DROPOUT
from mpcache.tuning.tuning import Start, Tuning
from mpcache.tuning.vpt import VptShallow

TEXT_ENCODERS = ("BERT", "RoBERTa")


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
