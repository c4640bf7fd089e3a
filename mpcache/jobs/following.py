"""A job's arguments, with a recipe's settings beneath them."""

import difflib
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin, get_type_hints

from mpcache.cache.formats import is_cache_path
from mpcache.errors import MpcacheError
from mpcache.heads import HEADS
from mpcache.jobs.arguments import Arguments
from mpcache.recipes import BUILT_IN, Layer, read_recipe
from mpcache.specs import Json

# What is read and written, and on which machine, is no part of a method.
NOT_SETTINGS = ("source", "output", "recipe", "device", "max_memory", "workers", "strict", "force", "return")
MODES = ("cached", "frozen", "tuned")
# A setting also cancels those of lower layers that only made sense beside the value that it replaces.
DISPLACED = {
    "lr": ("base_lr", "head_lr"),
    "base_lr": ("lr", "head_lr"),
    "seed": ("seeds",),
    "backbone": ("weights", "backbone_args", "mean", "std"),
}


@cache
def setting_types() -> Json:
    from mpcache.jobs.probe import probe  # its signature is the one list of the settings

    return {name: hint for name, hint in get_type_hints(probe).items() if name not in NOT_SETTINGS}


def following_recipe(flags: Arguments) -> Arguments:
    if flags.get("recipe") is None:
        return flags
    layers = list(read_recipe(flags.get("recipe"), setting_types()))
    for layer in layers:
        _check(layer)
    given = flags.among(setting_types())
    is_cache = is_cache_path(Path(flags.get("source")))

    def where(facts: set[str]) -> Json:
        return _merged(
            [*(one.settings for one in layers if not one.conditions or one.conditions & facts), given]
        )

    head, tuning = head_and_tuning(where(set()))
    facts = {head, tuning, "tuned"} if tuning else {head, "cached" if is_cache else "frozen"}
    settings = where(facts | {"cached"} if not tuning and "cache_dir" in where(facts) else facts)
    if layers[0].cached_backbone and not is_cache and "backbone" not in settings:
        raise MpcacheError(
            f"{layers[0].origin} was trained on a cache, and does not say how to extract one. Give a cache, "
            f"or --backbone {layers[0].cached_backbone} with any other options that it had."
        )
    return flags.above(settings)


def head_and_tuning(settings: Json) -> tuple[str, str | None]:
    head, tuning = settings.get("head", "mp"), settings.get("tune")
    if head != "mp+":
        return head, tuning
    if tuning not in (None, "psrp"):
        raise MpcacheError(f"--head mp+ means --head mp --tune psrp. Use --head mp with --tune {tuning}.")
    return "mp", "psrp"


def _merged(layers: list[Json]) -> Json:
    merged: Json = {}
    for settings in layers:
        displaced = {old for name in settings for old in DISPLACED.get(name, ())}
        if settings.get("backbone") == merged.get("backbone"):
            displaced -= set(DISPLACED["backbone"])
        if settings.get("head") == "mp+":
            displaced.add("tune")
        merged = {name: value for name, value in merged.items() if name not in displaced} | settings
    return merged


def _check(layer: Layer) -> None:
    types = setting_types()
    if unknown := layer.conditions - {*MODES, *HEADS}:
        _require_tunings(unknown, layer)
    if layer.conditions and layer.settings.keys() & {"head", "tune"}:
        raise MpcacheError(f"In {layer.origin}, head and tune belong above the [when] tables.")
    for name, value in layer.settings.items():
        if name not in types:
            close = difflib.get_close_matches(name, types, 1)
            hint = f"Did you mean {close[0]}?" if close else "Settings are named as the flags of `probe` are."
            raise MpcacheError(f"{layer.origin} has {name!r}, which a recipe cannot set. {hint}")
        if not _fits(value, types[name]):
            raise MpcacheError(f"In {layer.origin}, {name} is {value!r}, and takes {_wording(types[name])}.")


def _require_tunings(names: frozenset[str], layer: Layer) -> None:
    if layer.origin in BUILT_IN.values():  # tested, so that a cache is spared the import of timm
        return
    from mpcache.tuning import TUNINGS

    if unknown := names - TUNINGS.keys():
        raise MpcacheError(
            f"{layer.origin} has a [when] table for {min(unknown)!r}, which is no head, no tuning, and none "
            f"of: {', '.join(MODES)}."
        )


def _fits(value: Any, hint: Any) -> bool:
    kind = get_origin(hint) or hint
    if kind is UnionType:
        return any(_fits(value, option) for option in get_args(hint))
    if kind is Sequence:
        return type(value) is list and all(_fits(inner, *get_args(hint)) for inner in value)
    return type(value) is kind or (kind is float and type(value) is int)


def _wording(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", dict: "a table"}
    kinds = [get_origin(option) or option for option in get_args(hint)]
    return " or ".join(words.get(kind, "a list") for kind in kinds if kind not in (NoneType, os.PathLike))
