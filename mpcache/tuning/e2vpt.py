"""E²VPT (Han et al., ICCV 2023): VPT-deep with key-value prompts in every attention."""

from dataclasses import dataclass

from mpcache.tuning.prompts.attention import AttentionPrompting
from mpcache.tuning.vpt import VptDeep


@dataclass(frozen=True, kw_only=True)
class E2vpt(VptDeep):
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
