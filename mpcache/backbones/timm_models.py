"""Building timm models, and reading their preprocessing."""

import difflib
import math
from functools import partial
from typing import Any

import timm
import timm.layers
import torch
from torch import nn

from mpcache.backbones.checkpoints import State, hash_state, without_classifier
from mpcache.errors import DISK_ERRORS, MpcacheError
from mpcache.sizes import Size, resized
from mpcache.specs import Json, Preprocessing

# These make timm load other files, or build something that is not a classifier of RGB images.
RESERVED_ARGUMENTS = ("pretrained", "checkpoint_path", "features_only", "in_chans", "cache_dir")
CROP_MODES: Json = {"center": "shortest", "squash": "squash", "border": "longest"}
POSITION_TABLES = ("pos_embed", "rel_pos", "relative_position", "attention_biases")


def pretrained_config(name: str) -> Json:
    if not timm.is_model(name):
        close = difflib.get_close_matches(name, timm.list_models(), n=3)
        hint = f" Did you mean {' or '.join(close)}?" if close else ""
        raise MpcacheError(
            f"Unknown backbone {name!r}. Give a timm name, a Hugging Face name such as "
            f"facebook/dinov2-small, or a folder.{hint}"
        )
    try:
        config = timm.models.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise MpcacheError(f"timm has no weights called {name}. It has: {', '.join(tagged)}.") from None
    return config.to_dict()


def preprocessing(config: Json, size: Size) -> Preprocessing:
    share = config.get("crop_pct") or timm.data.DEFAULT_CROP_PCT
    return Preprocessing(
        resize_mode=CROP_MODES[config.get("crop_mode") or "center"],
        resize=resized(size, lambda side: math.floor(side / share)),
        crop=size,
        interpolation=config.get("interpolation") or "bicubic",
        crop_offset="round",
        mean=tuple(float(value) for value in config.get("mean") or timm.data.IMAGENET_DEFAULT_MEAN),
        std=tuple(float(value) for value in config.get("std") or timm.data.IMAGENET_DEFAULT_STD),
    )


def create(architecture: str, arguments: Json, *, pretrained: bool = False) -> nn.Module:
    """Build a timm model, with a fixed seed. `norm_eps` and `mlp_layer` are JSON stand-ins for classes."""
    if reserved := [name for name in arguments if name.startswith(RESERVED_ARGUMENTS)]:
        raise MpcacheError(
            f"The backbone argument {reserved[0]} is not supported. For weights, use --weights."
        )
    keywords = dict(arguments)
    if isinstance(keywords.get("img_size"), list):
        keywords["img_size"] = tuple(keywords["img_size"])
    if "norm_eps" in keywords:
        keywords["norm_layer"] = partial(nn.LayerNorm, eps=keywords.pop("norm_eps"))
    if keywords.get("mlp_layer") == "SwiGLUPacked":
        keywords["mlp_layer"] = timm.layers.SwiGLUPacked
    if pretrained:  # with another number of classes, timm would let any missing key stay random
        keywords.pop("num_classes", None)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            return timm.create_model(architecture, pretrained=pretrained, **keywords)
    except (ArithmeticError, AssertionError, LookupError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:600]
        raise MpcacheError(f"timm cannot build {architecture} with {arguments}: {reason}") from None
    except Exception as error:  # the errors of a download share no base class
        is_local = isinstance(error, MemoryError) or getattr(error, "errno", None) in DISK_ERRORS
        if is_local or not pretrained:
            raise
        raise MpcacheError(
            f"The weights of {architecture} cannot be fetched from the Hugging Face Hub "
            f"({type(error).__name__}). Check the connection and run the command again, or give them with "
            "--weights FILE."
        ) from None


def hash_pretrained(model: Any) -> str:
    """Hash the weights, except position tables: timm resizes those, with rounding that varies by CPU."""
    state: State = without_classifier(model.state_dict(), model)
    return hash_state({k: value for k, value in state.items() if not any(t in k for t in POSITION_TABLES)})
