"""`--init RUN`: continuing from a trained head, and from its tuning if it has one."""

import hashlib
from pathlib import Path

import safetensors.numpy

from mpcache.cache.layout import feature_fingerprint
from mpcache.errors import MpcacheError, some_of
from mpcache.heads.head import Head
from mpcache.jobs.material import Material
from mpcache.jobs.recording import Model
from mpcache.specs import Json, differences
from mpcache.training.restoring import load_tuning, restore_head
from mpcache.training.runs import Run
from mpcache.tuning.tuned import Tuned


class WarmStart:
    def __init__(self, path: Path, model: Model) -> None:
        self.path, self.run = path, Run.load(path)
        run = self.run
        recorded: Json = {"head": run.head, **run.head_options}
        wanted: Json = {"head": model.head, **run.head_options, **model.head_options}
        self.tuning_options = model.tuning_options
        if run.tuning:
            recorded |= {"tuning": run.tuning, **run.tuning_options}
            wanted |= {"tuning": model.tuning, **run.tuning_options, **model.tuning_options}
            self.tuning_options = run.tuning_options
        self._require_no(differences(recorded, wanted))

    @property
    def weights_hash(self) -> str:
        return hashlib.sha256(safetensors.numpy.save(self.run.weights)).hexdigest()[:16]

    def head_for(self, material: Material) -> Head:
        run, dataset = self.run, material.dataset
        self._require_no(differences(*map(feature_fingerprint, (run.backbone, material.backbone))))
        self._require_no(differences({"task": run.task}, {"task": dataset.task}))
        if run.classes != dataset.classes:
            odd = sorted(set(run.classes) ^ set(dataset.classes))
            self._require_no([f"classes differ, in {some_of(odd) or 'their order'}"])
        return restore_head(run).head.requires_grad_()

    def continue_tuning(self, tuned: Tuned) -> None:
        if self.run.tuning:
            load_tuning(self.run, tuned)

    def _require_no(self, differing: list[str]) -> None:
        if differing:
            raise MpcacheError(
                f"Training cannot continue from {self.path}: its {'; '.join(differing[:5])}. "
                "Use the same settings and data, or leave out --init."
            )
