"""Reading a file of weights without running it, and finding a model's state dict inside."""

import re
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor, nn

from mpcache.backbones.checkpoints import State, misfits, without_classifier
from mpcache.errors import MpcacheError, some_of
from mpcache.progress import log

USUAL_PLACES = ("state_dict", "model", "model_state_dict", "model_state")
AVERAGED = re.compile(r"teacher|(?<![a-z])ema(?![a-z])", re.IGNORECASE)
# A wrapper of single layers adds a private name, such as `_orig_mod`, in the middle of a key.
WRAPPER_NAMES = re.compile(r"(?<![^.])_\w*(mod|module)\.")
USUAL_OBJECTS = (
    "argparse.Namespace",
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)
DEEPEST_NESTING = 6

Checkpoint = dict[tuple[str, ...], State]  # each dict of tensors in a file, by the keys that lead to it


class Found(NamedTuple):
    stored: State  # as the file has it, less any wrapping
    converted: State  # under the model's own names


class _Ignored:
    """Stands in for a NumPy value in a checkpoint, and keeps nothing of it."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


class _Plain:
    """Stands in for any other object. It becomes a dict, since it may be one that holds weights."""

    def __new__(cls, *arguments: object) -> Any:
        return OrderedDict()


def read_checkpoint(path: Path) -> Checkpoint:
    """Read a safetensors or PyTorch file. The classes and functions that it names are never imported."""
    if not path.is_file():
        raise MpcacheError(f"The weights {path} do not exist. Give a file, or `none` for random weights.")
    named: list[str] = []
    try:
        if path.suffix.lower() == ".safetensors":
            content = safetensors.torch.load_file(path)
        else:
            if is_listed := zipfile.is_zipfile(path):  # PyTorch cannot list them for its older format
                named = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            stand_ins: list[Any] = [
                (_Ignored if n.startswith("numpy") else _Plain, n)
                for n in (named if is_listed else USUAL_OBJECTS)
            ]
            with torch.serialization.safe_globals(stand_ins):
                content = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise _not_plain(path, named or [type(error).__name__]) from None
    if checkpoint := dict(_dicts_of_tensors(content, (), set())):
        return checkpoint
    raise _not_plain(path, named) if named else MpcacheError(f"{path} holds no state dict.")


def usual_state(checkpoint: Checkpoint) -> State:
    """Return the state dict that a file with just one model would mean."""
    return checkpoint[max(checkpoint, key=lambda place: (_is_usual(place), len(checkpoint[place])))]


def find_state(
    checkpoint: Checkpoint, model: nn.Module, convert: Callable[[State], State], origin: object
) -> Found:
    """Try each dict of the file, under each prefix that many keys share. If none fits, return the closest."""
    fewest = len(without_classifier(model.state_dict(), model)) // 3
    tried = {name: Found(state, convert(state)) for name, state in candidates(checkpoint, fewest).items()}
    faults = {name: sum(map(len, misfits(one.converted, model).values())) for name, one in tried.items()}
    best = min(faults, key=faults.__getitem__)
    others = [n for n in tried if not faults[n] and not _are_equal(tried[n].converted, tried[best].converted)]
    announce_choice(origin, best, others)
    return tried[best]


def announce_choice(origin: object, taken: str, others: list[str]) -> None:
    if others:
        log.warning(
            "%s holds several sets of weights that fit. Taking %s, and not %s. To use that, save it alone.",
            *(origin, taken, some_of(others)),
        )


def candidates(checkpoint: Checkpoint, fewest: int) -> dict[str, State]:
    """Name the sets of at least `fewest` tensors. The usual place comes first, and then averaged weights."""
    return {name: state for _, name, state in sorted(_ranked(checkpoint, fewest), key=lambda one: one[0])}


def _not_plain(path: Path, details: list[str]) -> MpcacheError:
    return MpcacheError(
        f"{path} is not a plain file of tensors ({some_of(details, 3)}). It is damaged, or holds Python "
        "objects or TorchScript, which mpcache never runs. Save the state dict as .safetensors."
    )


def _dicts_of_tensors(
    content: object, place: tuple[str, ...], seen: set[int]
) -> Iterator[tuple[tuple[str, ...], State]]:
    if not isinstance(content, dict | list | tuple) or id(content) in seen or len(place) > DEEPEST_NESTING:
        return
    seen.add(id(content))
    entries = list(content.items() if isinstance(content, dict) else enumerate(content))
    if state := {WRAPPER_NAMES.sub("", str(k)): value for k, value in entries if isinstance(value, Tensor)}:
        if all(key.startswith("module.") for key in state):  # caches record the hash without DDP's prefix
            state = {key.removeprefix("module."): value for key, value in state.items()}
        yield place, state
    for key, value in entries:
        yield from _dicts_of_tensors(value, (*place, str(key)), seen)


def _is_usual(place: tuple[str, ...]) -> bool:
    return all(key in USUAL_PLACES for key in place)


def _ranked(checkpoint: Checkpoint, fewest: int) -> Iterator[tuple[tuple[bool, bool], str, State]]:
    for place, state in checkpoint.items():
        prefixes = Counter(key[: dot.end()] for key in state for dot in re.finditer(r"^|\.", key))
        for prefix, count in prefixes.items():
            if count >= fewest or (not prefix and state is usual_state(checkpoint)):
                name = ".".join([*place, prefix]).strip(".") or "the top level"
                inside = {k.removeprefix(prefix): value for k, value in state.items() if k.startswith(prefix)}
                yield (bool(prefix) or not _is_usual(place), not AVERAGED.search(name)), name, inside


def _are_equal(one: State, other: State) -> bool:
    return all(torch.equal(one[key], other[key]) for key in one.keys() & other.keys())
