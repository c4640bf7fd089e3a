"""A backbone that computes each image once, and keeps its features in a temporary folder."""

import os
import shutil
import tempfile
import uuid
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
        self.path = Path(self._owned.name)

    def __getstate__(self) -> dict[str, Any]:
        return {"path": self.path}


class RememberingBackbone(Backbone):
    """Its tokens are rounded to float16, as in a cache, so a result does not depend on what was kept."""

    def __init__(self, backbone: Backbone, folder: FeatureFolder) -> None:
        super().__init__(backbone.model, backbone.spec)
        self.folder, self._seed = (
            folder.path,
            xxhash.xxh3_64_intdigest(repr(self.spec.fingerprint()).encode()),
        )

    def forward(self, images: Tensor) -> Features:
        paths = [
            self.folder / xxhash.xxh3_128_hexdigest(one.tobytes(), self._seed) for one in images.cpu().numpy()
        ]
        rows = {
            index: safetensors.torch.load(path.read_bytes())
            for index, path in enumerate(paths)
            if path.exists()
        }
        if missing := [index for index in range(len(paths)) if index not in rows]:
            for index, summary, tokens in zip(missing, *super().forward(images[missing]), strict=True):
                rows[index] = {"summary": summary.cpu().clone(), "tokens": tokens.half().cpu().contiguous()}
                self._keep(paths[index], rows[index])
        joined = (
            torch.stack([rows[index][name] for index in range(len(paths))]) for name in Features._fields
        )
        return Features(*(values.to(images.device, torch.float32) for values in joined))

    def _keep(self, path: Path, row: dict[str, Tensor]) -> None:
        if self.folder.is_dir() and shutil.disk_usage(self.folder).free > LEAST_FREE_BYTES:
            scratch = self.folder / uuid.uuid4().hex  # another process may be writing the same image
            scratch.write_bytes(safetensors.torch.save(row))
            os.replace(scratch, path)
