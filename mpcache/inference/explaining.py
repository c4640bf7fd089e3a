"""What each prediction rests on: the tokens that drove it, and the nearest training images."""

from collections.abc import Generator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mpcache import files
from mpcache.data.loader import Loader, Request
from mpcache.devices import computing_in
from mpcache.errors import MpcacheError
from mpcache.evaluation.attribution import MaskedImage
from mpcache.inference.prediction import Prediction
from mpcache.inference.predictor import Predictor
from mpcache.inference.run_classifier import RunClassifier
from mpcache.inference.training_images import TrainingImages
from mpcache.overwriting import json_record, require_room_for_files
from mpcache.progress import progress, warn
from mpcache.report.documents import PAGE, versioned_json
from mpcache.report.explanations import explanations_page, map_picture
from mpcache.report.thumbnails import as_data_url, thumbnail
from mpcache.sizes import grid_of
from mpcache.specs import Json

RECORD = "explanations.json"
MOST_IMAGES = 1000
USUAL_GRID = (14, 14)  # for a backbone whose tokens form none


class Explainer:
    """Building it refuses what cannot be explained, before any image is classified."""

    def __init__(self, model: Path, predictor: Predictor, folder: Path, force: bool) -> None:
        if predictor.classifier.tokenizer:
            raise MpcacheError("--explain is for images, and the model reads text.")
        if not isinstance(predictor.classifier, RunClassifier):
            raise MpcacheError(f"--explain needs gradients, which {model} cannot give. Give its run instead.")
        if (count := len(predictor.dataset.items)) > MOST_IMAGES:
            raise MpcacheError(f"--explain takes at most {MOST_IMAGES:,} images, not {count:,}. Choose some.")
        self._model, self._folder, self._force, self.page = model, folder, force, folder / PAGE
        self._require_room()
        self._classifier, self._dataset = predictor.classifier, predictor.dataset
        self._training, self._warnings = None, []
        try:
            self._training = TrainingImages(model, self._classifier.run, self._classifier.device)
        except MpcacheError as error:
            self._warnings.append(f"The nearest training images are left out: {error}")
        warn(self._warnings)

    def following(
        self, batches: Generator[list[Prediction], None, None]
    ) -> Generator[list[Prediction], None, None]:
        """Pass the batches on, and explain them after the last."""
        predictions = []
        for batch in batches:
            predictions += batch
            yield batch
        contents, explained = {item.path: item.content for item in self._dataset.items}, []
        with progress("Explaining", len(predictions)) as advance:
            for prediction in predictions:
                explained.append(
                    self._explain(prediction, Request(str(prediction.path), contents[str(prediction.path)]))
                )
                advance(1)
        if flat := sum(not np.any(facts["map"]) for facts, _ in explained):
            self._warnings.append(
                f"{flat:,} maps are empty, since the answer has no gradient, as is usual for knn."
            )
            warn(self._warnings[-1:])
        results = {"model": str(self._model), "task": self._classifier.task.name, "warnings": self._warnings}
        with files.sole_writer(self._folder):
            self._require_room()
            record = versioned_json(results | {"explanations": [facts for facts, _ in explained]})
            files.write_folder(self._folder, {PAGE: explanations_page(results, explained), RECORD: record})

    def _explain(self, prediction: Prediction, request: Request) -> tuple[Json, Json]:
        """Return the facts, and the pictures for the page."""
        run, device = self._classifier.run, self._classifier.device
        rule = run.backbone.preprocessing
        loaded = Loader(self._dataset.reader, rule, rule_is_fixed=True).load([request])
        for reason in loaded.failures.values():
            raise MpcacheError(f"--explain needs {self._dataset.reader.place(request.path)}: {reason}.")
        pixels = torch.from_numpy(loaded.pixels[0]).to(device)
        output = int(prediction.outputs.argmax()) if run.task.has_classes else 0
        image = MaskedImage(
            partial(self._score, output),
            pixels.float(),
            255 * torch.tensor(rule.mean, device=device),
            grid_of(run.shape.tokens, rule.crop) or USUAL_GRID,
        )
        with computing_in("fp32", device):
            token_map = image.token_map()
            scores = image.check(token_map)
        if run.task.has_classes:
            scores = {name: float(torch.tensor(value).double().sigmoid()) for name, value in scores.items()}
        nearest = self._training.nearest(pixels) if self._training else []
        facts = prediction.as_json(top_k=3) | {
            "explained": run.classes[output],
            "map": token_map.tolist(),
            "scores": scores,
            "nearest": [
                {
                    "path": item.path,
                    "label": self._training.dataset.plain_label(item.label),
                    "similarity": similarity,
                }
                for item, similarity in nearest
                if self._training
            ],
        }
        pictures = {
            "image": as_data_url(loaded.pixels[0]),
            "map": map_picture(loaded.pixels[0], token_map.cpu().numpy()),
            "nearest": [
                thumbnail(self._training.dataset, item, rule) for item, _ in nearest if self._training
            ],
        }
        return facts, pictures

    def _score(self, output: int, pixels: Tensor) -> Tensor:
        """A class's log-odds, which unlike its probability do not flatten out near 1; or a value."""
        outputs = self._classifier.network(pixels)
        if not self._classifier.task.has_one_label:
            return outputs[:, output]
        return outputs[:, output] - outputs[:, torch.arange(outputs.shape[1]) != output].logsumexp(dim=1)

    def _require_room(self) -> None:
        record = json_record(self._folder / RECORD, ("format_version", "explanations"))
        require_room_for_files(
            self._folder, self._force, "a page of explanations", (PAGE, RECORD), bool(record), "--explain"
        )
