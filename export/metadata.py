"""What an exported file says about itself. Every value is JSON."""

import json
from dataclasses import dataclass
from typing import Self

from mpcache.specs import BackboneSpec, Preprocessing, to_json
from mpcache.version import __version__

IMAGES = "images"
FEATURES = ("summary", "tokens")
OUTPUTS = ("logits", "probabilities")


@dataclass(frozen=True, kw_only=True)
class Metadata:
    classes: list[str]
    backbone: BackboneSpec
    head: str
    reads_tokens: bool

    @property
    def preprocessing(self) -> Preprocessing:
        return self.backbone.preprocessing

    def encode(self) -> dict[str, str]:
        backbone = to_json(self.backbone)
        values = {
            "classes": self.classes,
            "preprocessing": backbone.pop("preprocessing"),
            "task": "classification",
            "mpcache_version": __version__,
            "backbone": backbone,
            "head": {"name": self.head, "reads_tokens": self.reads_tokens},
        }
        return {name: json.dumps(value) for name, value in values.items()}

    @classmethod
    def decode(cls, properties: dict[str, str]) -> Self:
        classes, preprocessing, backbone, head = (
            json.loads(properties[name]) for name in ("classes", "preprocessing", "backbone", "head")
        )
        spec = BackboneSpec.from_json(backbone | {"preprocessing": preprocessing})
        return cls(classes=classes, backbone=spec, head=head["name"], reads_tokens=head["reads_tokens"])
