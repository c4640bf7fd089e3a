"""A backbone that computes each image once, and keeps its features in a temporary folder."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import xxhash
from torch import Tensor

from mpcache.backbones.backbone import Backbone
from mpcache.features import Features

LEAST_FREE_BYTES = 2_000_000_000  # with less, features are computed again and not kept


class FeatureFolder:
    """The folder is removed with the object that made it. Pickled copies use it for as long as it lasts."""

    def __init__(self) -> None:
        self._owned = tempfile.TemporaryDirectory(prefix="mpcache-", ignore_cleanup_errors=True)
        self._name = Path(self._owned.name).name

    @property
    def path(self) -> Path:
        return Path(tempfile.gettempdir(), self._name)

    def __getstate__(self) -> dict[str, Any]:
        return {"_name": self._name}


class RememberingBackbone(Backbone):
    """Its tokens are rounded to float16, as in a cache, so a result does not depend on what was kept."""

    def __init__(self, backbone: Backbone, folder: FeatureFolder) -> None:
        super().__init__(backbone.model, backbone.spec)
        self.folder = folder.path
        # Features are found by their pixels, which already show the framing and the window.
        preprocessing = replace(self.spec.preprocessing.with_whole_frame(), window=None)
        self._identity = repr(replace(self.spec, preprocessing=preprocessing).fingerprint())

    def forward(self, images: Tensor) -> Features:
        def compute(missing: Tensor) -> dict[str, Tensor]:
            summary, tokens = Backbone.forward(self, missing)
            return {"summary": summary, "tokens": tokens.half()}

        return Features(**self._remembered(images, "features", compute))

    def features_of_blocks(self, images: Tensor, numbers: Sequence[int]) -> list[Features]:
        """Only their summaries, since the pilot of the framing reads no more."""

        def compute(missing: Tensor) -> dict[str, Tensor]:
            blocks = Backbone.features_of_blocks(self, missing, numbers)
            return {str(number): features.summary for number, features in enumerate(blocks)}

        found = self._remembered(images, f"blocks {numbers}", compute)
        return [Features.of_summary(found[str(number)]) for number in range(len(found))]

    def _remembered(
        self, images: Tensor, kind: str, compute: Callable[[Tensor], dict[str, Tensor]]
    ) -> dict[str, Tensor]:
        seed = xxhash.xxh3_64_intdigest(f"{self._identity} {kind}".encode())
        names = [xxhash.xxh3_128_hexdigest(image.tobytes(), seed) for image in images.cpu().numpy()]
        paths = [self.folder / name for name in names]
        rows = [safetensors.torch.load(path.read_bytes()) if path.exists() else {} for path in paths]
        if missing := [index for index, row in enumerate(rows) if not row]:
            computed = compute(images[missing])
            for position, index in enumerate(missing):
                for name, values in computed.items():
                    rows[index][name] = values[position].cpu().contiguous().clone()
                self._keep(paths[index], rows[index])
        stacked = {name: torch.stack([row[name] for row in rows]) for name in rows[0]}
        return {name: values.to(images.device, torch.float32) for name, values in stacked.items()}

    def _keep(self, path: Path, row: dict[str, Tensor]) -> None:
        if self.folder.is_dir() and shutil.disk_usage(self.folder).free > LEAST_FREE_BYTES:
            scratch = self.folder / uuid.uuid4().hex  # another process may be writing the same image
            scratch.write_bytes(safetensors.torch.save(row))
            os.replace(scratch, path)
