"""Recipes: TOML files of `probe`'s settings, in layers. The built-in ones lie in papers/recipes."""

import difflib
import json
import tomllib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from mpcache.config.jobs import RECIPE_SETTINGS, head_and_tuning, training_mode
from mpcache.config.setting import TYPE_NAMES
from mpcache.config.training import CACHED
from mpcache.errors import MpcacheError
from mpcache.runtime import paths
from mpcache.specs import DEFAULT_BACKBONE, RUN_RECORD, Json

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parents[1].glob("papers/recipes/*.toml"))}
MAX_BYTES = 1_000_000
MAX_DEPTH = 16
MODES = ("cached", "frozen", "tuned")  # a [when] table may name these, as well as heads and tunings
# A setting also cancels those of earlier layers that only made sense beside the value that it replaces.
CANCELS = {
    "lr": ("base_lr", "head_lr"),
    "base_lr": ("lr", "head_lr"),
    "seed": ("seeds",),
    "backbone": ("weights", "backbone_args", "mean", "std"),
}


class Layer(NamedTuple):
    """Settings that hold always, or where any of the conditions does. Later layers override earlier ones."""

    origin: Path
    conditions: frozenset[str]
    settings: Json
    cached_backbone: str | None = None  # of a run on a cache, which holds none of `extract`'s options


def read_recipe(name: str, folder: Path = Path(), depth: int = 0) -> Iterator[Layer]:
    """`name` is a built-in recipe, a file or a run."""
    path = BUILT_IN.get(name, folder / name)
    if (path / RUN_RECORD).is_file():
        yield _layer_of_run(path)
        return
    if not path.is_file():
        raise MpcacheError(f"{path} is no recipe. Give a TOML file, a run, or one of: {', '.join(BUILT_IN)}.")
    if depth > MAX_DEPTH:
        raise MpcacheError(f"{path} extends itself, or over {MAX_DEPTH} other recipes.")
    settings = _parsed(path)
    parent = settings.pop("extends", "")
    cases = settings.pop("when", {})
    are_tables = isinstance(cases, dict) and all(isinstance(case, dict) for case in cases.values())
    if not (isinstance(parent, str) and are_tables):
        raise MpcacheError(
            f'In {path}, `extends` takes one name, and `when` tables such as [when."mp,linear"].'
        )
    if parent:
        yield from read_recipe(parent, path.parent, depth + 1)
    yield Layer(path, frozenset(), _as_arguments(settings, path))
    for conditions, case in cases.items():
        yield Layer(path, frozenset(map(str.strip, conditions.split(","))), _as_arguments(case, path))


def _parsed(path: Path) -> Json:
    if path.stat().st_size > MAX_BYTES:
        raise MpcacheError(f"{path} is too large for a recipe: the limit is 1 MB.")
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (RecursionError, ValueError) as error:
        raise MpcacheError(f"{path} is not TOML in UTF-8: {error}") from None


def _as_arguments(settings: Json, path: Path) -> Json:
    """Names may be spelled as the flags are."""
    named = {name.lower().replace("-", "_"): value for name, value in settings.items()}
    if len(named) < len(settings):
        raise MpcacheError(f"{path} gives one setting in two spellings. Keep one.")
    return named


def _layer_of_run(run: Path) -> Layer:
    try:
        record = json.loads((run / RUN_RECORD).read_bytes())
        head = record["head"]
        if members := record.get("choices", {}).get("members"):
            raise MpcacheError(
                f"{run} is a blend, and so no recipe. Give one of its runs: {', '.join(members)}."
            )
        tuning = record["tuning"]
        model = {"head": head["name"], "tune": tuning["name"], **head["options"], **tuning["options"]}
        recorded = record["settings"] | model
        settings = {k: v for k, v in recorded.items() if k in RECIPE_SETTINGS and v is not None}
        for name, key in record.get("path_keys", {}).items():
            if name in settings:
                settings[name] = str(paths.find(settings[name], key, run) or settings[name])
        was_given_images = "backbone" in settings
        return Layer(run, frozenset(), settings, None if was_given_images else record["backbone"]["name"])
    except (KeyError, TypeError, ValueError) as error:
        raise MpcacheError(f"The run {run} is damaged ({type(error).__name__}: {error}).") from None


def apply_recipe(given: Json, is_head_or_tuning: Callable[[str], bool]) -> Json:
    """The given values, over the settings of the recipe that they name, if they name one."""
    if "recipe" not in given:
        return given
    layers = list(read_recipe(given["recipe"]))
    for layer in layers:
        _check(layer, is_head_or_tuning)

    def merged(conditions: set[str]) -> Json:
        applying = (layer for layer in layers if not layer.conditions or layer.conditions & conditions)
        return _merge([*(layer.settings for layer in applying), given])

    def matching_conditions(settings: Json) -> set[str]:
        head, tuning = head_and_tuning(settings)
        if tuning:
            return {head, tuning, "tuned"}
        return {head, "cached" if training_mode(settings) == CACHED else "frozen"}

    conditions = matching_conditions(merged(set()) | {"cache_dir": None})
    # A cache_dir, which a [when.frozen] table may have set, makes [when.cached] apply too.
    settings = merged(conditions | matching_conditions(merged(conditions)))
    if layers[0].cached_backbone and not given.get("is_cache") and "backbone" not in settings:
        raise MpcacheError(
            f"{layers[0].origin} was trained on a cache, and does not say how to extract one. Give a cache, "
            f"or --backbone {layers[0].cached_backbone} with any other options that it had."
        )
    return settings


def recipe_settings(given: Json) -> Json:
    """Those settings of any recipe that always hold, such as how to read the source."""
    layers = read_recipe(given["recipe"]) if "recipe" in given else ()
    return _merge([layer.settings for layer in layers if not layer.conditions])


def has_lr_of_another_model(settings: Json) -> bool:
    """Whether the recipe is a run, and its learning rate now goes to another head or tuning."""
    first = next(read_recipe(settings["recipe"]))
    keeps_lr = first.origin.is_dir() and settings["lr"] == first.settings.get("lr")
    return keeps_lr and head_and_tuning(settings) != head_and_tuning(first.settings)


def _merge(layers: list[Json]) -> Json:
    merged: Json = {}
    for settings in layers:
        cancelled = {old for name in settings for old in CANCELS.get(name, ())}
        if settings.get("backbone") == merged.get("backbone", DEFAULT_BACKBONE):
            cancelled -= set(CANCELS["backbone"])
        if settings.get("head") == "mp+":
            cancelled.add("tune")
        if merged.get("head") == "mp+" and settings.get("tune") not in (None, "psrp"):
            merged["head"] = "mp"
        merged = {name: value for name, value in merged.items() if name not in cancelled} | settings
    return merged


def _check(layer: Layer, is_head_or_tuning: Callable[[str], bool]) -> None:
    # Tests check the built-in recipes' conditions, since looking up a tuning imports timm, which is slow.
    unchecked = [] if layer.origin in BUILT_IN.values() else sorted(layer.conditions - set(MODES))
    for name in unchecked:
        if not is_head_or_tuning(name):
            raise MpcacheError(
                f"{layer.origin} has a [when] table for {name!r}, which is no head, no tuning, and none "
                f"of: {', '.join(MODES)}."
            )
    if layer.conditions and layer.settings.keys() & {"head", "tune"}:
        raise MpcacheError(f"In {layer.origin}, head and tune belong above the [when] tables.")
    for name, value in layer.settings.items():
        if name not in RECIPE_SETTINGS:
            close = difflib.get_close_matches(name, RECIPE_SETTINGS, 1)
            hint = f"Did you mean {close[0]}?" if close else "Settings are named as the flags of `probe` are."
            raise MpcacheError(f"{layer.origin} has {name!r}, which a recipe cannot set. {hint}")
        kind = RECIPE_SETTINGS[name].type
        if not (RECIPE_SETTINGS[name].read or _has_type(value, kind)):
            wanted = TYPE_NAMES.get(kind, "a table")
            if get_origin(kind) is tuple:
                wanted = f"{TYPE_NAMES[get_args(kind)[0]]} or a list"
            raise MpcacheError(f"In {layer.origin}, {name} is {value!r}, and takes {wanted}.")


def _has_type(value: Any, kind: Any) -> bool:
    if get_origin(kind) is tuple:
        return all(_has_type(part, get_args(kind)[0]) for part in (value if type(value) is list else [value]))
    return type(value) in {float: (float, int), Path: (str,)}.get(kind, (get_origin(kind) or kind,))
