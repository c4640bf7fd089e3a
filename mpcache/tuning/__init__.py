"""Ways to add or unfreeze parameters in a backbone. A tuning knows nothing of heads or training."""

from mpcache.tuning.adapters import Adapter, AdaptFormer, Lora, Psrp, Ssf
from mpcache.tuning.prompting import E2vpt, PromptTuning, PTuningV2, VptDeep, VptShallow
from mpcache.tuning.tuning import Tuning
from mpcache.tuning.unfreezing import Bias, Full, Partial, Sidetune

TUNINGS: dict[str, type[Tuning]] = {
    "psrp": Psrp,
    "ssf": Ssf,
    "adaptformer": AdaptFormer,
    "adapter": Adapter,
    "lora": Lora,
    "vpt-shallow": VptShallow,
    "vpt-deep": VptDeep,
    "e2vpt": E2vpt,
    "bias": Bias,
    "partial": Partial,
    "sidetune": Sidetune,
    "full": Full,
    "prompt-tuning": PromptTuning,
    "p-tuning-v2": PTuningV2,
}
