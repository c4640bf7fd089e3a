"""Recipes: TOML files of `probe`'s settings. The built-in ones lie beside this file."""

import json
import tomllib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from mpcache import paths
from mpcache.errors import MpcacheError
from mpcache.specs import RUN_RECORD, Json

BUILT_IN = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}
MAX_BYTES, MAX_DEPTH = 1_000_000, 16


class Layer(NamedTuple):
    """Settings that hold always, or where any of the conditions does. Later layers override earlier ones."""

    origin: Path
    conditions: frozenset[str]
    settings: Json
    cached_backbone: str | None = None  # of a run on a cache, which holds none of `extract`'s options


def read_recipe(name: str, known: Collection[str], folder: Path = Path(), depth: int = 0) -> Iterator[Layer]:
    """`name` is a built-in recipe, a file or a run. Of a run's settings, only the `known` ones are taken."""
    path = BUILT_IN.get(name, folder / name)
    if (path / RUN_RECORD).is_file():
        yield _layer_of_run(path, known)
        return
    if not path.is_file():
        raise MpcacheError(f"{path} is no recipe. Give a TOML file, a run, or one of: {', '.join(BUILT_IN)}.")
    if depth > MAX_DEPTH:
        raise MpcacheError(f"{path} extends itself, or over {MAX_DEPTH} other recipes.")
    settings = _parsed(path)
    parent, cases = settings.pop("extends", ""), settings.pop("when", {})
    if not (
        isinstance(parent, str) and isinstance(cases, dict) and all(type(c) is dict for c in cases.values())
    ):
        raise MpcacheError(
            f'In {path}, `extends` takes one name, and `when` tables such as [when."mp,linear"].'
        )
    if parent:
        yield from read_recipe(parent, known, path.parent, depth + 1)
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


def _layer_of_run(run: Path, known: Collection[str]) -> Layer:
    try:
        record = json.loads((run / RUN_RECORD).read_bytes())
        head, tuning = record["head"], record["tuning"]
        model = {"head": head["name"], "tune": tuning["name"], **head["options"], **tuning["options"]}
        settings = {k: v for k, v in (record["settings"] | model).items() if k in known and v is not None}
        for name, key in record.get("path_keys", {}).items():
            if name in settings:
                settings[name] = str(paths.find(settings[name], key, run) or settings[name])
        was_given_images = "backbone" in settings
        return Layer(run, frozenset(), settings, None if was_given_images else record["backbone"]["name"])
    except (KeyError, TypeError, ValueError) as error:
        raise MpcacheError(f"The run {run} is damaged ({type(error).__name__}: {error}).") from None
