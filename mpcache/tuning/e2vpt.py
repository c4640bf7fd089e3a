"""E²VPT (Han et al., ICCV 2023): VPT-deep with key-value prompts in every attention."""

from dataclasses import dataclass

from mpcache.config.choices import KV_INITS, KV_PLACES, KV_STRATEGIES
from mpcache.errors import require_choice
from mpcache.tuning.prompts.attention import AttentionPrompting
from mpcache.tuning.tuning import require_size
from mpcache.tuning.vpt import VptDeep


@dataclass(frozen=True, kw_only=True)
class E2vpt(VptDeep):
    kv_prompts: int = 5
    kv_strategy: str = "D"
    kv_separate: bool = False
    kv_place: str = "before"
    kv_init: str = "he"

    def __post_init__(self) -> None:
        super().__post_init__()
        require_size(0, kv_prompts=self.kv_prompts)
        require_choice("strategy", self.kv_strategy, KV_STRATEGIES)
        require_choice("place", self.kv_place, KV_PLACES)
        require_choice("initialisation", self.kv_init, KV_INITS)

    def attention_prompting(self) -> AttentionPrompting:
        return AttentionPrompting(
            length=self.kv_prompts,
            strategy=self.kv_strategy,
            separate=self.kv_separate,
            place=self.kv_place,
            initialisation=self.kv_init,
        )
