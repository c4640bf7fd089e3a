"""What an exported file says about itself. Every value is JSON."""

import json
from dataclasses import dataclass
from typing import Self

from mpcache.specs import REGRESSION, BackboneSpec, Preprocessing, to_json
from mpcache.version import __version__

IMAGES = "images"
FEATURES = ("summary", "tokens")


def output_names(task: str) -> list[str]:
    return ["values"] if task == REGRESSION else ["logits", "probabilities"]


@dataclass(frozen=True, kw_only=True)
class Metadata:
    task: str
    classes: list[str]
    backbone: BackboneSpec
    head: str
    reads_tokens: bool
    tuning: str | None

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    def encode(self) -> dict[str, str]:
        backbone = to_json(self.backbone)
        values = {
            "classes": self.classes,
            "preprocessing": backbone.pop("preprocessing"),
            "task": self.task,
            "tuning": self.tuning,
            "mpcache_version": __version__,
            "backbone": backbone,
            "head": {"name": self.head, "reads_tokens": self.reads_tokens},
        }
        return {name: json.dumps(value) for name, value in values.items()}

    @classmethod
    def decode(cls, properties: dict[str, str]) -> Self:
        names = ("task", "classes", "preprocessing", "backbone", "head", "tuning")
        task, classes, preprocessing, backbone, head, tuning = (
            json.loads(properties[name]) for name in names
        )
        return cls(
            task=task,
            classes=classes,
            backbone=BackboneSpec.from_json(backbone | {"preprocessing": preprocessing}),
            head=head["name"],
            reads_tokens=head["reads_tokens"],
            tuning=tuning,
        )
