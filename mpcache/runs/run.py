"""A run: a folder with all that is needed to predict and export, and nothing that can execute. No torch."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from mpcache import files
from mpcache.errors import MpcacheError, some_of
from mpcache.overwriting import foreign_files, json_record, refuse_to_delete, require_replaceable
from mpcache.specs import (
    RUN_RECORD,
    BackboneSpec,
    FeatureShape,
    Json,
    check_classes,
    require_readable_version,
    to_json,
)
from mpcache.tasks import TASKS, Task

FORMAT_VERSION = 2
SERIES = "series.json"  # in a folder of runs
WEIGHTS, BACKBONE, SAMPLES = "weights.safetensors", "backbone.safetensors", "samples.safetensors"
NOVELTY, TOKENIZER = "novelty.safetensors", "tokenizer.json"
ONE_PER_OUTPUT = ("classifier.bias", "second_order.bias", "class_weights")  # each head has one of these
BACKBONE_PREFIX = "backbone."  # of the names of the weights that a tuning trained
RUN_FILES = (RUN_RECORD, WEIGHTS, BACKBONE, SAMPLES, NOVELTY, TOKENIZER)


@dataclass(frozen=True, kw_only=True)
class Run:
    format_version: int  # the oldest that describes this run, so that older releases can read what they know
    task: Task
    backbone: BackboneSpec
    blocks: list[int]  # those that the head reads; empty if it reads only the last
    shape: FeatureShape
    classes: list[str]
    head: str
    head_options: Json
    tuning: str | None
    tuning_options: Json
    from_block: int | None  # the tuning changed only the blocks after this one
    unreached: list[str]  # the tuning's parameters that the head does not depend on, and that are not stored
    scale: list[float]  # multiplies the head's outputs
    shift: list[float]  # is added after scaling
    training: Json  # settings, choices, history, metrics and versions: for people to read
    weights: dict[str, np.ndarray]
    novelty: dict[str, np.ndarray]  # empty if the run cannot give a novelty score
    samples: np.ndarray
    trained_on: np.ndarray  # the first eight bytes of each training image's hash
    embedded_backbone: bytes | None
    tokenizer: str | None  # as JSON, if it reads text

    @property
    def temperature(self) -> float:
        return self.training["calibration"]["temperature"] if self.task.has_classes else 1.0

    def save(self, path: Path, documents: dict[str, bytes] | None = None) -> None:
        """Write the run to `path` atomically, with `documents` as extra files that nothing depends on."""
        contents = {
            WEIGHTS: safetensors.numpy.save(self.weights),
            SAMPLES: safetensors.numpy.save({"images": self.samples, "trained_on": self.trained_on}),
        }
        if self.tokenizer:
            contents[TOKENIZER] = self.tokenizer.encode()
        if self.novelty:
            contents[NOVELTY] = safetensors.numpy.save(self.novelty)
        if self.embedded_backbone is not None:
            contents[BACKBONE] = self.embedded_backbone
        record = {
            "format_version": self.format_version,
            "task": self.task.name,
            "head": {"name": self.head, "options": self.head_options},
            "tuning": {"name": self.tuning, "options": self.tuning_options, "unreached": self.unreached},
            "output": {"scale": self.scale, "shift": self.shift},
            "backbone": to_json(self.backbone),
            "shape": to_json(self.shape),
            **({"blocks": self.blocks, "from_block": self.from_block} if self.format_version > 1 else {}),
            "classes": self.classes,
            **self.training,
            "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()},
        }
        contents[RUN_RECORD] = json.dumps(record, indent=2).encode() + b"\n"
        files.write_folder(path, contents | (documents or {}))

    @classmethod
    def load(cls, path: Path) -> Self:
        if not (path / RUN_RECORD).is_file():
            what = f"is not a run: it has no {RUN_RECORD}" if path.exists() else "does not exist"
            if unfinished_folder(path).is_dir():
                raise MpcacheError(f"{path} is unfinished. Run the same `mpcache probe` command again.")
            if (path / SERIES).is_file():
                runs = sorted(str(record.parent) for record in path.glob(f"*/{RUN_RECORD}"))
                raise MpcacheError(f"{path} is a series. Give one of its runs: {some_of(runs, 3)}.")
            raise MpcacheError(f"{path} {what}. Make a run with `mpcache probe`.")
        try:
            record = json.loads((path / RUN_RECORD).read_bytes())
            require_readable_version(path, version := record.pop("format_version"), FORMAT_VERSION)
            head, tuning, output, hashes = map(record.pop, ("head", "tuning", "output", "sha256"))
            backbone = BackboneSpec.from_json(record.pop("backbone"))

            def checked(name: str) -> bytes:
                content = (path / name).read_bytes()
                if hashlib.sha256(content).hexdigest() != hashes[name]:
                    raise ValueError(f"{name} is not as it was written")
                return content

            samples = safetensors.numpy.load(checked(SAMPLES))
            run = cls(
                format_version=version,
                task=TASKS[record.pop("task")],
                blocks=record.pop("blocks") if version > 1 else [],
                from_block=record.pop("from_block") if version > 1 else None,
                backbone=backbone,
                shape=FeatureShape(**record.pop("shape")),
                classes=record.pop("classes"),
                head=head["name"],
                head_options=head["options"],
                tuning=tuning["name"],
                tuning_options=tuning["options"],
                unreached=list(tuning["unreached"]),
                scale=list(map(float, output["scale"])),
                shift=list(map(float, output["shift"])),
                training=record,
                weights=safetensors.numpy.load(checked(WEIGHTS)),
                novelty=safetensors.numpy.load(checked(NOVELTY)) if NOVELTY in hashes else {},
                samples=samples["images"],
                trained_on=samples["trained_on"],
                embedded_backbone=checked(BACKBONE) if backbone.needs_embedding else None,
                tokenizer=checked(TOKENIZER).decode() if backbone.reads_text else None,
            )
            run._check_against_tensors()
            return run
        except (AttributeError, FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise MpcacheError(
                f"The run {path} is damaged ({type(error).__name__}: {error}). "
                "Restore it from a copy, or run `mpcache probe` again."
            ) from None

    def _check_against_tensors(self) -> None:
        """Check run.json against the tensors. It has no checksum, so that people can rename classes in it."""
        outputs = next((len(self.weights[name]) for name in ONE_PER_OUTPUT if name in self.weights), None)
        check_classes(self.classes, outputs)
        if not len(self.scale) == len(self.shift) == (1 if self.task.has_classes else len(self.classes)):
            raise ValueError(f"its output scale does not fit a {self.task} model")
        numbers = [*self.blocks, *([] if self.from_block is None else [self.from_block])]
        if not all(type(number) is int and number > 0 for number in numbers):
            raise ValueError("its blocks are not whole numbers from 1 on")
        if self.samples.shape[1:] != self.backbone.preprocessing.shape:
            raise ValueError(f"it was trained on images of {self.samples.shape[1]} pixels, not its crop size")


def recorded_source(path: Path, run: Run) -> Path | None:
    """Find what the run was trained on. It has the path as it was typed, perhaps from a folder above it."""
    places = (start / run.training["settings"]["source"] for start in (Path(), *path.resolve().parents))
    return next(filter(Path.exists, places), None)


def unfinished_folder(run: Path) -> Path:
    return Path(f"{run.resolve()}.unfinished")


def is_run(path: Path) -> bool:
    return json_record(path / RUN_RECORD, ("format_version", "head", "backbone", "sha256")) is not None


def require_room_for_run(path: Path, force: bool, documents: Sequence[str] = ()) -> None:
    require_replaceable(path, force, "a run", is_run)
    refuse_to_delete(path, foreign_files(path, lambda name: name in (*RUN_FILES, *documents)))
