"""A head from its name and options."""

import inspect
from dataclasses import replace

from torch import nn

from mpcache.errors import MpcacheError, require_choice, require_known_options
from mpcache.heads import HEADS
from mpcache.heads.blend import BLEND, Blend
from mpcache.heads.head import Head
from mpcache.runtime.devices import seeded
from mpcache.specs import FeatureShape, Json


def option_names(name: str) -> list[str]:
    require_choice("head", name, HEADS)
    parameters = inspect.signature(HEADS[name]).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind is parameter.KEYWORD_ONLY]


def require_task(name: str, task: str) -> None:
    if task not in HEADS[name].tasks:
        able = ", ".join(other for other, kind in HEADS.items() if task in kind.tasks)
        raise MpcacheError(f"The {name} head cannot learn {task} targets. These can: {able}.")


def build_head(
    name: str, shape: FeatureShape, classes: int, options: Json, seed: int = 0, init_std: float | None = None
) -> Head:
    if name == BLEND:
        heads = []
        for member in options["members"]:
            own_shape = replace(shape.of_parts(member["parts"]), tokens=member["tokens"])
            heads.append(build_head(member["head"], own_shape, classes, member["options"]))
        return Blend(shape, options["members"], heads)
    require_known_options(f"--head {name}", options, option_names(name))
    with seeded(seed):
        head = HEADS[name](shape, classes, **options)
        for layer in head.modules():
            if init_std and isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=init_std)
                if layer.bias is not None:
                    nn.init.zeros_(layer.bias)
    return head
