"""How a setting is declared. Its flag, its key in a recipe and its checks all follow from one field."""

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import Field, dataclass, field, fields, replace
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, ClassVar, Self, TypeVar, get_args, get_origin

from mpcache.errors import MpcacheError, flag, require_at_least, require_between, require_choice
from mpcache.specs import Json

Value = TypeVar("Value")
NOT_VALUES = ("source", "on_epoch", "settings")  # among the locals of a public function
TYPE_NAMES = {int: "a whole number", float: "a number", bool: "true or false", str: "text", Path: "text"}


@dataclass(frozen=True)
class Setting:
    help: str
    usual: str | None = None  # the default in words, where the field's own is None
    metavar: str | None = None
    choices: Collection[str] = ()
    at_least: int | None = None
    limits: tuple[int, int] | None = None  # the lowest and the highest value
    is_fraction: bool = False  # from 0 to below 1
    is_negatable: bool = True  # a true-or-false setting also gets --no-NAME
    read: Callable[[Any], object] | None = None  # checks a value that may have several forms
    # The rest comes from the field and its class.
    name: str = ""
    type: Any = None
    default: Any = None
    section: str = ""

    def check(self, value: Any) -> None:
        if self.read:
            self.read(value)
        elif self.type in (bool, int, float) and (isinstance(value, str) or (self.type is int and value % 1)):
            raise MpcacheError(f"{self.name} is {value!r}, and takes {TYPE_NAMES[self.type]}.")
        if self.choices:
            require_choice(flag(self.name), value, self.choices)
        if self.is_fraction and not 0 <= value < 1:
            raise MpcacheError(f"{flag(self.name)} must be at least 0 and below 1, not {value}.")
        if self.limits:
            require_between(*self.limits, **{self.name: value})
        if self.at_least is not None:
            require_at_least(self.at_least, **{self.name: value})


def setting(default: Value, help: str, **details: Any) -> Value:
    """Declare a field of a Config. `details` are the fields of Setting."""
    return field(default=default, metadata={"setting": Setting(help, **details)})


@dataclass(frozen=True, kw_only=True)
class Config:
    """A group of settings, which may hold other groups. A setting's name is unique among them all."""

    section: ClassVar[str] = "Options"  # its heading in the help

    def __post_init__(self) -> None:
        for name, declared in self._direct_settings().items():
            if getattr(self, name) is not None:
                declared.check(getattr(self, name))

    @classmethod
    def build(cls, values: Mapping[str, Any]) -> Self:
        """Fill this group and those inside it from plain values by name. Other names are passed over."""
        arguments = {}
        for member in fields(cls):
            kind = _field_type(member)
            if _is_config(kind):
                arguments[member.name] = kind.build(values)
            elif values.get(member.name) is not None:
                arguments[member.name] = _converted(values[member.name], kind)
        return cls(**arguments)

    @classmethod
    def settings(cls) -> dict[str, Setting]:
        """The settings of this group and of those inside it, by name."""
        found = cls._direct_settings()
        for kind in filter(_is_config, map(_field_type, fields(cls))):
            found |= kind.settings()
        return found

    def given(self) -> Json:
        """This group's own settings that are not None."""
        values = {name: getattr(self, name) for name in self._direct_settings()}
        return {name: value for name, value in values.items() if value is not None}

    @classmethod
    def _direct_settings(cls) -> dict[str, Setting]:
        found = {}
        for member in fields(cls):
            if declared := member.metadata.get("setting"):
                details = {"name": member.name, "type": _field_type(member), "default": member.default}
                found[member.name] = replace(declared, section=cls.section, **details)
        return found


def given_values(keywords: Mapping[str, Any]) -> Json:
    """A public function's arguments that are not None, as JSON would hold them. Its objects are left out."""
    names = [name for name in keywords if name not in NOT_VALUES]
    return {name: _plain(keywords[name]) for name in names if keywords[name] is not None}


def _field_type(member: Field) -> Any:
    """A field's type, without its `| None`."""
    options = get_args(member.type) if get_origin(member.type) is UnionType else [member.type]
    return next(option for option in options if option is not NoneType)


def _is_config(kind: Any) -> bool:
    return get_origin(kind) is None and issubclass(kind, Config)


def _converted(value: Any, kind: Any) -> Any:
    if get_origin(kind) is tuple:  # one number stands for a list of one
        numbers = value if isinstance(value, list | tuple) else [value]
        return tuple(map(float, numbers) if get_args(kind)[0] is float else numbers)
    return Path(value) if kind is Path else value


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's arrays and scalars
        return value.tolist()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, dict):
        return {name: _plain(inner) for name, inner in value.items()}
    return list(map(_plain, value)) if isinstance(value, Sequence) and not isinstance(value, str) else value
