"""Ways to add or unfreeze parameters in a backbone. A tuning knows nothing of heads or training."""

from mpcache.tuning.adapter import Adapter
from mpcache.tuning.adaptformer import AdaptFormer
from mpcache.tuning.bias import Bias
from mpcache.tuning.e2vpt import E2vpt
from mpcache.tuning.full import Full
from mpcache.tuning.lora import Lora
from mpcache.tuning.partial import Partial
from mpcache.tuning.psrp import Psrp
from mpcache.tuning.sidetune import Sidetune
from mpcache.tuning.ssf import Ssf
from mpcache.tuning.text_baselines import PromptTuning, PTuningV2
from mpcache.tuning.tuning import Tuning
from mpcache.tuning.vpt import VptDeep, VptShallow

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
