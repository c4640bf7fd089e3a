"""What an exported file says about itself. Every value is JSON."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from mpcache.cache.codec import bases_checksum
from mpcache.runs.run import Record, Run
from mpcache.runtime.version import __version__
from mpcache.specs import BackboneSpec, FeatureShape, require_readable_version, to_json
from mpcache.tasks import TASKS, Task

FORMAT_VERSION = 3
IMAGES = "images"
TEXT = ("input_ids", "attention_mask")
NOVELTY = "novelty"
TOKENIZER = "tokenizer"
FEATURES = ("summary", "tokens")


def external_data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


@dataclass(frozen=True, kw_only=True)
class Metadata:
    task: Task
    classes: list[str]
    backbone: BackboneSpec
    head: str
    reads_tokens: bool
    tuning: str | None
    has_novelty: bool = False
    is_refitted: bool = False  # it was trained on its validation images too
    bases: str | None = None  # their checksum, if it learned from a compact cache
    tokenizer: str | None = None  # JSON already

    @classmethod
    def of_run(cls, run: Run, reads_tokens: bool, has_novelty: bool) -> Self:
        return cls(
            task=run.task,
            classes=run.classes,
            backbone=run.backbone,
            head=run.head,
            reads_tokens=reads_tokens,
            tuning=run.tuning,
            has_novelty=has_novelty,
            is_refitted=bool(run.record.settings.get("refit")),
            bases=bases_checksum(run.bases),
            tokenizer=run.tokenizer,
        )

    def as_run(self, path: Path) -> Run:
        """A run without weights or a history, to hold the outcomes of an exported file."""
        settings = {"seed": None, "balance": False, "refit": self.is_refitted}
        return Run(
            path=path,
            task=self.task,
            backbone=self.backbone,
            shape=FeatureShape(summary_width=0, tokens=0, token_width=0),
            classes=self.classes,
            head=self.head,
            tuning=self.tuning,
            tokenizer=self.tokenizer,
            record=Record(mode="", trainable_parameters=0, seconds={"train": 0}, settings=settings),
        )

    @property
    def input_type(self) -> str:
        return "int64" if self.tokenizer else "uint8"

    @property
    def output_names(self) -> tuple[str, ...]:
        return (*self.task.output_names, *([NOVELTY] if self.has_novelty else []))

    def encode(self) -> dict[str, str]:
        backbone = to_json(self.backbone)
        if self.backbone.needs_embedding:  # keep the user's folder names out of a shared file
            backbone["name"] = Path(self.backbone.name).name
        values = {
            "format_version": FORMAT_VERSION,
            "classes": self.classes,
            "preprocessing": backbone.pop("preprocessing"),
            "task": self.task.name,
            "tuning": {"name": self.tuning},
            "mpcache_version": __version__,
            "backbone": backbone,
            "head": {"name": self.head, "reads_tokens": self.reads_tokens},
            **({NOVELTY: True} if self.has_novelty else {}),
            **({"refit": True} if self.is_refitted else {}),
            **({"bases": self.bases} if self.bases else {}),
        }
        encoded = {name: json.dumps(value) for name, value in values.items()}
        return encoded | {TOKENIZER: self.tokenizer} if self.tokenizer else encoded

    @classmethod
    def decode(cls, path: Path, properties: dict[str, str]) -> Self:
        require_readable_version(path, json.loads(properties["format_version"]), FORMAT_VERSION)
        task = json.loads(properties["task"])
        names = ("classes", "preprocessing", "backbone", "head", "tuning")
        classes, preprocessing, backbone, head, tuning = (json.loads(properties[name]) for name in names)
        if task not in TASKS:
            raise ValueError(f"its task is {task!r}, which mpcache does not know")
        spec = BackboneSpec.from_json(backbone | {"preprocessing": preprocessing})
        return cls(
            task=TASKS[task],
            classes=classes,
            backbone=spec,
            head=head["name"],
            reads_tokens=head["reads_tokens"],
            tuning=tuning["name"],
            has_novelty=NOVELTY in properties,
            is_refitted="refit" in properties,
            bases=json.loads(properties.get("bases", "null")),
            tokenizer=properties[TOKENIZER] if spec.reads_text else None,
        )
