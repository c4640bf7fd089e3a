"""Training on the images themselves, with a frozen backbone or a tuned one."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.training_mode import add_drop_path
from mpcache.cache.layout import feature_fingerprint
from mpcache.data.dataset import Item
from mpcache.data.loader import Decoders, Loader, default_workers
from mpcache.devices import backbone_batch_size, training_precision
from mpcache.errors import DivergedError, MpcacheError, is_out_of_memory
from mpcache.heads.head import Head
from mpcache.heads.objectives import OBJECTIVES
from mpcache.jobs.material import Material
from mpcache.jobs.setup import Setup
from mpcache.jobs.workshop import Workshop
from mpcache.specs import Json, to_json
from mpcache.training.augmentation import BatchAugmenter, image_augmenter
from mpcache.training.live_split import LiveSplit
from mpcache.training.regimen import Augmentation
from mpcache.training.rehearsal import LESS_MEMORY
from mpcache.training.unfinished import Unfinished


@dataclass(frozen=True, kw_only=True)
class LiveTraining:
    material: Material
    backbone: Backbone
    setup: Setup
    augmentation: Augmentation
    unfinished: Unfinished
    force: bool

    def __post_init__(self) -> None:
        if self.augmentation.drop_path:
            add_drop_path(self.backbone.model, self.augmentation.drop_path, self.backbone.spec.name)

    @contextmanager
    def workshop(self, head: Head, model: Json, *, is_frozen: bool) -> Iterator[Workshop]:
        """`model` describes what is trained, so that a training is resumed only by its own command."""
        material, setup, device = self.material, self.setup, self.setup.device
        dataset, preprocessing = material.dataset, material.backbone.preprocessing
        precision = training_precision(setup.precision, device, is_live=True)
        regimen = setup.regimen_for(material, [head], in_pairs=self.augmentation.mixes)
        workers = default_workers(device.type != "cpu") if setup.workers is None else setup.workers

        def open_split(items: list[Item]) -> LiveSplit:
            targets = torch.from_numpy(dataset.targets.encode([item.label for item in items])).to(device)
            dense = OBJECTIVES[dataset.task](targets, len(dataset.classes), False).dense
            return LiveSplit(
                items=items,
                targets=targets,
                loader=Loader(dataset.root, preprocessing, augment=image_augmenter(self.augmentation)),
                decoders=decoders,
                augmenter=BatchAugmenter(self.augmentation, preprocessing, dense),
                frozen=self.backbone.to(device) if is_frozen else None,
                precision=precision,
                scoring_batch=min(
                    backbone_batch_size(device), 4 * regimen.images_in_a_pass(setup.ranks.count)
                ),
                device=device,
                ranks=setup.ranks,
            )

        workshop = Workshop(
            material=material,
            open_split=open_split,
            regimen=replace(regimen, train_tokens=material.shape.tokens),
            seed=setup.seed,
            precision=precision,
            balance=setup.balance,
            refit=setup.refit,
            unfinished=self.unfinished,
            more_settings=to_json(self.augmentation),
        )
        described: Json = {"backbone": feature_fingerprint(material.backbone), "data": self._data_hash()}
        described["refit"] = "any"  # it only adds a stage
        described["accumulate"] = "any"  # it is the remedy for a training that ran out of memory
        self.unfinished.claim(workshop.settings | model | described, self.force)
        try:
            with Decoders(workers) as decoders:
                yield workshop
        except DivergedError:
            self.unfinished.remove()
            raise
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            raise MpcacheError(f"Out of memory on {device}. {LESS_MEMORY}") from None

    def _data_hash(self) -> str:
        """The test split has no part in training."""
        seen = [(i.content, i.label, i.split) for i in self.material.dataset.items if i.split != "test"]
        return hashlib.sha256(repr((seen, self.material.dataset.classes)).encode()).hexdigest()[:16]
