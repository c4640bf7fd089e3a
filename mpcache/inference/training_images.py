"""A run's training images, searched for those most like a new one."""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from mpcache.backbones.loading import restore_backbone
from mpcache.cache.reader import Cache
from mpcache.data.dataset import Item, short_hashes
from mpcache.devices import computing_in
from mpcache.errors import MpcacheError
from mpcache.evaluation.neighbours import most_similar
from mpcache.files import is_cache_path
from mpcache.runs.run import Run, recorded_source

NEAREST = 4


class TrainingImages:
    """Likeness is the cosine of the summaries in the run's cache, even if the run has tuned its backbone."""

    def __init__(self, path: Path, run: Run, device: torch.device) -> None:
        recorded = Path(run.training["settings"]["source"])
        if not is_cache_path(recorded):
            raise MpcacheError(f"{path} was not trained on a cache.")
        if not (source := recorded_source(path, run)):
            raise MpcacheError(f"{recorded}, which {path} was trained on, is gone.")
        cache = Cache(source)
        self.dataset, self._device = cache.catalog.dataset, device
        is_known = np.isin(short_hashes(item.content for item in self.dataset.items), run.trained_on)
        self._items = [item for item, known in zip(self.dataset.items, is_known, strict=True) if known]
        if (
            not self._items
            or self.dataset.is_unlabelled
            or cache.layout.backbone.conflicts_with(run.backbone)
        ):
            raise MpcacheError(f"{source} is no longer the cache that {path} was trained on.")
        summaries = cache.gather("summary", cache.catalog.rows(self._items))
        self._summaries = F.normalize(torch.from_numpy(summaries)).to(device)
        self._backbone = restore_backbone(run.backbone, run.embedded_backbone).to(device)

    @torch.no_grad()
    def nearest(self, pixels: torch.Tensor) -> list[tuple[Item, float]]:
        with computing_in("fp32", self._device):
            summary = F.normalize(self._backbone(pixels[None]).summary)
            similarities, rows = most_similar(summary, self._summaries, NEAREST)
        return [
            (self._items[row], value)
            for row, value in zip(rows[0].tolist(), similarities[0].tolist(), strict=True)
        ]
