"""A job's many keyword arguments, sorted into the settings of the layers below."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from mpcache.data.columns import Columns
from mpcache.data.sources import Source
from mpcache.errors import MpcacheError, flag
from mpcache.progress import log
from mpcache.specs import Json

Settings = TypeVar("Settings")

SOURCE_ARGUMENTS = (
    *("task", "label_separator", "decimal_mark", "label_case"),
    *("path_column", "label_column", "split_column", "group_column"),
)


class Arguments:
    """Built from a job's `locals()`. None means "not given". Values become plain, whatever their library."""

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._given = {name: _plain(value) for name, value in arguments.items() if value is not None}
        self._of_recipe: set[str] = set()
        self.notices: list[str] = []  # of the recipe's settings that were left out

    def above(self, recipe: Json) -> "Arguments":
        merged = Arguments(recipe | self._given)
        merged._of_recipe = recipe.keys() - self._given.keys()
        return merged

    def changed(self, **values: Any) -> "Arguments":
        other = Arguments(self._given | values)
        other._of_recipe, other.notices = self._of_recipe, self.notices
        return other

    def get(self, name: str, default: Any = None) -> Any:
        return self._given.get(name, default)

    def among(self, names: Iterable[str]) -> Json:
        return {name: self._given[name] for name in names if name in self._given}

    def numbers(self, name: str) -> tuple[float, ...] | None:
        """One number or several."""
        return tuple(map(float, np.atleast_1d(self._given[name]))) if name in self._given else None

    def settings(self, kind: type[Settings], **converted: Any) -> Settings:
        """A dataclass whose fields are named as the arguments."""
        return kind(**self.among(field_names(kind)) | converted)

    def leave_out(self, names: Iterable[str], reason: str) -> None:
        """Those of them that only a recipe has set."""
        if dropped := [name for name in self.among(names) if name in self._of_recipe]:
            self.notices.append(f"Left out of the recipe, since each {reason}: {', '.join(dropped)}.")
            log.warning("%s", self.notices[-1])
            self._given = {name: value for name, value in self._given.items() if name not in dropped}

    def refuse(self, names: Collection[str], reason: str, remedy: str) -> None:
        self.leave_out(names, reason)
        for name, value in self.among(names).items():
            raise MpcacheError(f"{flag(f'no_{name}' if value is False else name)} {reason}. {remedy}")

    def source(self) -> Source:
        return Source(
            path=Path(self.get("source")),
            root=Path(self.get("root")) if self.get("root") else None,
            columns=Columns(**{role: self.get(f"{role}_column") for role in field_names(Columns)}),
            **self.among(("task", "label_separator", "decimal_mark", "label_case")),
        )


def field_names(kind: Any) -> list[str]:
    return [field.name for field in fields(kind)]


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    return [_plain(inner) for inner in value] if isinstance(value, list | tuple) else value
