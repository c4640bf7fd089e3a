"""A model's files: finding them, reading weights without running them, and loading those strictly."""

import hashlib
import json
import re
import sys
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError, RemoteEntryNotFoundError
from torch import Tensor, nn

from mpcache.errors import DISK_ERRORS, MpcacheError, shortlist
from mpcache.runtime.progress import log
from mpcache.specs import Json

State = dict[str, Tensor]
Checkpoint = dict[tuple[str, ...], State]  # each dict of tensors in a file, by the keys that lead to it

WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
PATCH_KERNELS = ("patch_embed.proj.weight", "visual.conv1.weight", "visual.trunk.patch_embed.proj.weight")
MOCO_PREFIX = "base_encoder."
MAE_DECODER_PREFIXES = ("decoder_", "mask_token")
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
    return ". ".join(f"{fault}: {shortlist(keys)}" for fault, keys in keys_by_fault.items() if keys)


def serialise(model: nn.Module) -> bytes:
    state = without_classifier(model.state_dict(), model)
    return safetensors.torch.save({key: value.cpu().contiguous().clone() for key, value in state.items()})


def _has_other_patches(state: State, model: nn.Module) -> bool:
    """Whether the patch sizes differ. timm would resample the kernel and load ViT-B/32 into ViT-B/16."""
    kernel = model.state_dict().get(PATCH_KERNELS[0])
    return kernel is not None and any(
        key in state and state[key].shape[2:] not in (kernel.shape[2:], ()) for key in PATCH_KERNELS
    )


def misfits(state: State, model: nn.Module) -> dict[str, list[str]]:
    given = without_classifier(state, model)
    needed = without_classifier(model.state_dict(), model)
    return {
        "Missing": [key for key in needed if key not in given and not key.endswith("num_batches_tracked")],
        "Unexpected": [key for key in given if key not in needed],
        "Wrong shape": [
            f"{key} {list(given[key].shape)} for {list(value.shape)}"
            for key, value in needed.items()
            if key in given and given[key].shape != value.shape
        ],
    }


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
            is_listed = zipfile.is_zipfile(path)  # PyTorch cannot list them for its older format
            if is_listed:
                named = sorted(torch.serialization.get_unsafe_globals_in_checkpoint(path))
            objects = named if is_listed else USUAL_OBJECTS
            stand_ins: list[Any] = [(_Ignored if n.startswith("numpy") else _Plain, n) for n in objects]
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


def load_best_fit(
    model: nn.Module, checkpoint: Checkpoint, convert: Callable[[State], State], origin: object, name: str
) -> State:
    """Load the set of weights that fits, or name the faults of the closest. Return it as the file has it."""
    stored = candidates(checkpoint, fewest=len(without_classifier(model.state_dict(), model)) // 3)
    converted = {place: convert(state) for place, state in stored.items()}
    faults = {place: sum(map(len, misfits(state, model).values())) for place, state in converted.items()}
    best = min(faults, key=faults.__getitem__)
    fitting = [place for place in faults if not faults[place]]
    announce_choice(origin, best, [p for p in fitting if not _are_equal(converted[p], converted[best])])
    load_strictly(model, converted[best], origin, name)
    return stored[best]


def announce_choice(origin: object, taken: str, others: list[str]) -> None:
    if others:
        log.warning(
            "%s holds several sets of weights that fit. Taking %s, and not %s. To use that, save it alone.",
            *(origin, taken, shortlist(others)),
        )


def candidates(checkpoint: Checkpoint, fewest: int) -> dict[str, State]:
    """Name the sets of at least `fewest` tensors: each dict, under each prefix that so many keys share."""
    ranked = []
    for place, state in checkpoint.items():
        prefixes = Counter(key[: dot.end()] for key in state for dot in re.finditer(r"^|\.", key))
        for prefix, count in prefixes.items():
            if count >= fewest or (not prefix and state is usual_state(checkpoint)):
                name = ".".join([*place, prefix]).strip(".") or "the top level"
                inside = {k.removeprefix(prefix): value for k, value in state.items() if k.startswith(prefix)}
                # The usual place comes first, and then averaged weights.
                rank = (bool(prefix) or not _is_usual(place), not AVERAGED.search(name))
                ranked.append((rank, name, inside))
    return {name: state for _, name, state in sorted(ranked, key=lambda entry: entry[0])}


def _not_plain(path: Path, details: list[str]) -> MpcacheError:
    return MpcacheError(
        f"{path} is not a plain file of tensors ({shortlist(details, 3)}). It is damaged, or holds Python "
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


def _are_equal(first: State, second: State) -> bool:
    return all(torch.equal(first[key], second[key]) for key in first.keys() & second.keys())


class OfflineError(MpcacheError):
    """The Hub cannot be reached, and its local cache lacks the file."""


class Repository:
    """A model's files, in a local folder or on the Hugging Face Hub."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.revision = revision
        # A recorded revision means the Hub, even if a folder of the same name lies here.
        self.is_local = revision is None and Path(name).is_dir()

    def file(self, filename: str) -> Path | None:
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            path = Path(hf_hub_download(self.name, filename, revision=self.revision))
        except RemoteEntryNotFoundError:
            return None
        except Exception as error:  # the Hub's client, its HTTP library and Xet share no base class
            if isinstance(error, OSError) and error.errno in DISK_ERRORS:
                raise
            kind = OfflineError if isinstance(error, LocalEntryNotFoundError) else MpcacheError
            raise kind(
                f"{self.name} is not a folder here, and its {filename} cannot be fetched from the Hugging "
                f"Face Hub ({type(error).__name__}). Check the name and the connection, and run the command "
                "again; for a private model, set HF_TOKEN."
            ) from None
        self.revision = self.revision or path.parent.name  # the Hub's cache names the folder by commit
        return path

    def json(self, filename: str) -> Json:
        path = self.file(filename)
        if path is None:
            raise MpcacheError(
                f"{self.name} has no {filename}. Save the model and its image processor there."
            )
        try:
            return dict(json.loads(path.read_bytes()))
        except (TypeError, ValueError) as error:
            raise MpcacheError(f"{path} is not a JSON object: {error}.") from None

    def image_processor(self) -> Json:
        """Return its settings. A processor of both images and text saves them inside its own."""
        path = self.first_file(("preprocessor_config.json", "processor_config.json"))
        if path and path.name == "processor_config.json":
            return self.json("processor_config.json").get("image_processor") or {}
        return self.json("preprocessor_config.json")

    def weights(self) -> State:
        path = self.first_file(WEIGHT_FILES)
        if path is None:
            raise MpcacheError(f"{self.name} has no weights: none of {', '.join(WEIGHT_FILES)}.")
        if path.suffix != ".json":
            return usual_state(read_checkpoint(path))
        state: State = {}
        for shard in sorted(set(self.json(path.name)["weight_map"].values())):
            state |= usual_state(read_checkpoint(self.file(shard) or Path(self.name, shard)))
        return state

    def first_file(self, filenames: Iterable[str]) -> Path | None:
        unreachable = None
        for filename in filenames:
            try:
                if path := self.file(filename):
                    return path
            except OfflineError as error:
                unreachable = unreachable or error  # the Hub's local cache may hold one of the others
        if unreachable:
            raise unreachable
        return None
