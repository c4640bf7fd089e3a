"""What each prediction rests on: the tokens that drove it, and the nearest training images.

The map holds integrated gradients (Sundararajan et al., 2017), summed over each token's patch, on the way
from a plain grey image to the real one. It needs only gradients, and so suits every backbone and head.
"""

import copy
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mpcache.cache.reader import Cache
from mpcache.data.dataset import Dataset, Item, among_hashes
from mpcache.data.images.loader import Loader, Request
from mpcache.errors import MpcacheError
from mpcache.metrics.linalg import most_similar
from mpcache.model.model import Model
from mpcache.model.predictions import Prediction
from mpcache.model.torch_model import TorchModel
from mpcache.report.documents import versioned_json
from mpcache.report.templates import TEMPLATES, as_data_url, thumbnail
from mpcache.runs.run import PAGE
from mpcache.runtime.devices import computing_in
from mpcache.runtime.display import label_text
from mpcache.runtime.files import is_cache_path
from mpcache.runtime.outputs import FolderKind, Output, claim
from mpcache.runtime.progress import progress, warn
from mpcache.specs import Grid, Json, find_grid

GRADIENT_STEPS = 4
TOKEN_WEIGHT = 0.25  # in its own value; the rest is the mean of its neighbourhood, which is less noisy
MASKED_FRACTION = 0.2
RANDOM_MASKS = 3
DARKEST = 0.15  # the brightness of a token that did not raise the score
BRIGHT_QUANTILE = 0.95  # so that one extreme token does not darken all the others
USUAL_GRID = (14, 14)  # for a backbone whose tokens form none
NEAREST_IMAGES = 4
MOST_IMAGES = 1000
RECORD = "explanations.json"
EXPLANATIONS = FolderKind(
    "a page of explanations",
    RECORD,
    keys=("format_version", "explanations"),
    names=(PAGE, RECORD),
    option="--explain",
)


@dataclass(frozen=True)
class MaskedImage:
    """`score` maps pixels [batch, height, width, 3] to one number for each image."""

    score: Callable[[Tensor], Tensor]
    pixels: Tensor  # [height, width, 3]
    grey: Tensor  # [3]
    grid: Grid

    def token_map(self) -> Tensor:
        """Return how much each token raised the score, as [rows, columns]."""
        levels = (torch.arange(GRADIENT_STEPS, device=self.pixels.device) + 0.5) / GRADIENT_STEPS
        masks = levels[:, None, None].repeat(1, *self.grid).requires_grad_()
        gradients = torch.autograd.grad(self._scores(masks).sum(), masks)[0].mean(dim=0)
        smoothed = F.avg_pool2d(gradients[None], 3, 1, 1, count_include_pad=False)[0]
        return smoothed.lerp(gradients, TOKEN_WEIGHT)

    @torch.no_grad()
    def check(self, token_map: Tensor) -> dict[str, float]:
        """Return the score of the whole image, with the map's top tokens grey, and with random ones grey."""
        count = token_map.numel()
        generator = torch.Generator().manual_seed(0)
        orders = [token_map.flatten().argsort(descending=True).cpu()]
        orders += [torch.randperm(count, generator=generator) for _ in range(RANDOM_MASKS)]
        masks = torch.ones(1 + len(orders), count)
        masks[1:].scatter_(1, torch.stack(orders)[:, : max(1, round(count * MASKED_FRACTION))], 0)
        scores = self._scores(masks.unflatten(1, self.grid).to(self.pixels.device))
        whole, top_masked = scores[:2].tolist()
        return {"whole": whole, "top_masked": top_masked, "random_masked": float(scores[2:].mean())}

    def _scores(self, masks: Tensor) -> Tensor:
        kept = F.interpolate(masks[:, None], self.pixels.shape[:2])[:, 0, :, :, None]
        return self.score(self.grey + kept * (self.pixels - self.grey))


def map_picture(pixels: np.ndarray, token_map: np.ndarray) -> str:
    """The image, lit where the map is high."""
    raised = token_map.clip(0)
    levels = (raised / (np.quantile(raised, BRIGHT_QUANTILE) or raised.max() or 1)).clip(0, 1)
    light = Image.fromarray(levels.astype(np.float32)).resize(pixels.shape[1::-1], Image.Resampling.BILINEAR)
    return as_data_url((pixels * (DARKEST + (1 - DARKEST) * np.asarray(light)[:, :, None])).astype(np.uint8))


@contextmanager
def explaining(model: Model, dataset: Dataset, folder: Path, force: bool) -> Iterator["Explainer"]:
    """Refuse what cannot be explained, before any image is classified."""
    if model.metadata.tokenizer:
        raise MpcacheError("--explain is for images, and the model reads text.")
    if not isinstance(model, TorchModel):
        raise MpcacheError("--explain needs gradients, which an ONNX file cannot give. Give its run instead.")
    if len(dataset.items) > MOST_IMAGES:
        raise MpcacheError(
            f"--explain takes at most {MOST_IMAGES:,} images, not {len(dataset.items):,}. Choose some."
        )
    with claim(folder, EXPLANATIONS, force) as output:
        yield Explainer(model, dataset, output)


class TrainingImages:
    """Likeness is the cosine of the summaries in the run's cache, even if the run has tuned its backbone."""

    def __init__(self, model: TorchModel) -> None:
        run = model.run
        recorded = Path(run.record.settings["source"])
        if not is_cache_path(recorded):
            raise MpcacheError(f"{run.path} was not trained on a cache.")
        source = run.find("source")
        if source is None:
            raise MpcacheError(f"{recorded}, which {run.path} was trained on, is gone.")
        cache = Cache(source)
        self.dataset = cache.catalog.dataset
        self._items = among_hashes(self.dataset.items, run.trained_on)
        has_other_features = cache.layout.backbone.conflicts_with(run.backbone)
        if not self._items or self.dataset.is_unlabelled or has_other_features:
            raise MpcacheError(f"{source} is no longer the cache that {run.path} was trained on.")
        self._summaries = F.normalize(torch.from_numpy(cache.summaries(self._items))).to(model.device)
        # The model has not run yet, so a tuning has not yet changed its backbone.
        self._backbone = (copy.deepcopy(model.backbone) if run.tuning else model.backbone).to(model.device)

    @torch.no_grad()
    def nearest(self, pixels: Tensor) -> list[tuple[Item, float]]:
        with computing_in("fp32", pixels.device):
            summary = F.normalize(self._backbone(pixels[None]).summary)
            [similarities], [rows] = most_similar(summary, self._summaries, NEAREST_IMAGES)
        items = [self._items[row] for row in rows.tolist()]
        return list(zip(items, similarities.tolist(), strict=True))


class Explainer:
    def __init__(self, model: TorchModel, dataset: Dataset, output: Output) -> None:
        self.page = output.path / PAGE
        self._model = model
        self._dataset = dataset
        self._output = output
        self._training = None
        self._warnings: list[str] = []
        try:
            self._training = TrainingImages(model)
        except MpcacheError as error:
            self._warn(f"The nearest training images are left out: {error}")

    def _warn(self, warning: str) -> None:
        self._warnings.append(warning)
        warn([warning])

    def following(
        self, batches: Generator[list[Prediction], None, None]
    ) -> Generator[list[Prediction], None, None]:
        """Pass the batches on, and explain them after the last."""
        predictions = []
        for batch in batches:
            predictions += batch
            yield batch
        items = {item.path: item for item in self._dataset.items}
        explained = []
        with progress("Explaining", len(predictions)) as advance:
            for prediction in predictions:
                explained.append(self._explain(prediction, items[str(prediction.path)]))
                advance(1)
        if flat := sum(not np.any(facts["map"]) for facts, _ in explained):
            self._warn(f"{flat:,} maps are empty, since the answer has no gradient, as is usual for knn.")
        results = {"model": str(self._model.run.path), "task": self._model.task, "warnings": self._warnings}
        record = versioned_json(results | {"explanations": [facts for facts, _ in explained]})
        template = TEMPLATES.get_template("explanations.html")
        html = template.render(**results, explained=explained, label_text=label_text)
        self._output.write({PAGE: html.encode(), RECORD: record})

    def _explain(self, prediction: Prediction, item: Item) -> tuple[Json, Json]:
        """Return the facts, and the pictures for the page."""
        run = self._model.run
        device = self._model.device
        preprocessing = run.backbone.preprocessing
        reader = self._dataset.reader
        loaded = Loader(reader, preprocessing, window_is_fixed=True).load([Request(item.path, item.content)])
        if loaded.failures:
            raise MpcacheError(f"--explain needs {reader.place(item.path)}: {loaded.failures[0]}.")
        pixels = torch.from_numpy(loaded.pixels[0]).to(device)
        output = int(prediction.outputs.argmax()) if run.task.has_classes else 0
        image = MaskedImage(
            partial(self._score, output),
            pixels.float(),
            255 * torch.tensor(preprocessing.mean, device=device),
            find_grid(run.shape.tokens, preprocessing.crop) or USUAL_GRID,
        )
        with computing_in("fp32", device):
            token_map = image.token_map()
            scores = image.check(token_map)
        if run.task.has_classes:
            scores = {name: float(torch.tensor(value).double().sigmoid()) for name, value in scores.items()}

        nearest = []
        thumbnails = []
        if training := self._training:
            for other, similarity in training.nearest(pixels):
                label = training.dataset.plain_label(other.label)
                nearest.append({"path": other.path, "label": label, "similarity": similarity})
                thumbnails.append(thumbnail(training.dataset, other, preprocessing))
        facts = {
            "explained": run.classes[output],
            "map": token_map.tolist(),
            "scores": scores,
            "nearest": nearest,
        }
        pictures = {
            "image": as_data_url(loaded.pixels[0]),
            "map": map_picture(loaded.pixels[0], token_map.cpu().numpy()),
            "nearest": thumbnails,
        }
        return prediction.as_json(top_k=3) | facts, pictures

    def _score(self, output: int, pixels: Tensor) -> Tensor:
        """A class's log-odds, which unlike its probability do not flatten out near 1; or a value."""
        outputs = self._model.network(pixels)
        if not self._model.run.task.has_one_label:
            return outputs[:, output]
        return outputs[:, output] - outputs[:, torch.arange(outputs.shape[1]) != output].logsumexp(dim=1)
