"""Hashing weights, fitting them to a model's names, and loading them strictly."""

import hashlib
import sys
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from mpcache.errors import MpcacheError, some_of

State = dict[str, Tensor]

PATCH_KERNELS = ("patch_embed.proj.weight", "visual.conv1.weight", "visual.trunk.patch_embed.proj.weight")
MOCO_PREFIX = "base_encoder."
MAE_DECODER_PREFIXES = ("decoder_", "mask_token")


def hash_state(state: State) -> str:
    digest = hashlib.sha256()
    for key in sorted(state):
        tensor = state[key].detach().contiguous()
        digest.update(f"{key} {tensor.dtype} {tuple(tensor.shape)}".encode())
        digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def is_moco(state: State) -> bool:
    return any(key.startswith(MOCO_PREFIX) for key in state)


def to_timm_layout(state: State, model: nn.Module) -> State:
    """Keep only a MoCo v3 or MAE encoder, then let timm rename (CLIP, DINOv2...) and resize the tensors."""
    if is_moco(state):
        state = {key.removeprefix(MOCO_PREFIX): v for key, v in state.items() if key.startswith(MOCO_PREFIX)}
    if any(key.startswith("decoder_") for key in state):
        state = {key: value for key, value in state.items() if not key.startswith(MAE_DECODER_PREFIXES)}
    if all(key.partition(".")[0].isdecimal() for key in state):  # nn.Sequential(*model.children())
        names = {str(number): name for number, (name, _) in enumerate(model.named_children())}
        parts = ((*key.partition("."), value) for key, value in state.items())
        state = {names.get(first, first) + dot + rest: value for first, dot, rest, value in parts}
    if not any(misfits(state, model).values()) or _has_other_patches(state, model):
        return state
    convert = getattr(sys.modules[type(model).__module__], "checkpoint_filter_fn", None)
    try:
        return convert(dict(state), model) if convert else state
    except (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return state  # another model's checkpoint: `load_strictly` will name the keys


def without_classifier(state: State, model: Any) -> State:
    """Drop the weights of the model's own classifier, which features never pass through."""
    names = model.pretrained_cfg.get("classifier") or ()
    prefixes = tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))
    return {key: value for key, value in state.items() if not key.startswith(prefixes)}


def load_strictly(model: nn.Module, state: State, origin: object, name: str) -> None:
    if problems := misfits_text(misfits(state, model)):
        raise MpcacheError(
            f"The weights in {origin} do not fit {name}. {problems}. Check --backbone and --backbone-args."
        )
    model.load_state_dict(without_classifier(state, model), strict=False)


def misfits_text(keys_by_fault: dict[str, list[str]]) -> str:
    return ". ".join(f"{fault}: {some_of(keys)}" for fault, keys in keys_by_fault.items() if keys)


def serialise(model: nn.Module) -> bytes:
    state = without_classifier(model.state_dict(), model)
    return safetensors.torch.save({key: value.cpu().contiguous().clone() for key, value in state.items()})


def _has_other_patches(state: State, model: nn.Module) -> bool:
    """Whether the patch sizes differ. timm would resample the kernel and load ViT-B/32 into ViT-B/16."""
    own = model.state_dict().get(PATCH_KERNELS[0])
    return own is not None and any(
        key in state and state[key].shape[2:] not in (own.shape[2:], ()) for key in PATCH_KERNELS
    )


def misfits(state: State, model: nn.Module) -> dict[str, list[str]]:
    given, needed = without_classifier(state, model), without_classifier(model.state_dict(), model)
    return {
        "Missing": [key for key in needed if key not in given and not key.endswith("num_batches_tracked")],
        "Unexpected": [key for key in given if key not in needed],
        "Wrong shape": [
            f"{key} {list(given[key].shape)} for {list(value.shape)}"
            for key, value in needed.items()
            if key in given and given[key].shape != value.shape
        ],
    }
