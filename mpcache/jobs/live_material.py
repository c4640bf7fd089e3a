"""Images and a backbone for live training."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from mpcache.backbones import checkpoints
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import load_backbone, restore_backbone
from mpcache.data.dataset import Dataset
from mpcache.data.loader import sample_images
from mpcache.data.skipped import refuse_skipped, report_skipped
from mpcache.data.splits import Carving, announce_splits, assign_splits
from mpcache.data.survey import survey
from mpcache.errors import MpcacheError, some_of
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.backbone_arguments import backbone_choice
from mpcache.jobs.material import Material
from mpcache.ranks import Ranks

Check = Callable[[Backbone], None]  # refuses a backbone, before any image is read


def from_images(arguments: Arguments, ranks: Ranks, check: Check) -> tuple[Material, Backbone]:
    source, choice = arguments.source(), backbone_choice(arguments)
    # As `extract` carves by default. --seed leaves the split alone, so that seeds can be compared.
    carving = Carving(fraction=arguments.get("val_fraction", Carving.fraction))
    listed = ranks.on_first(source.read)
    backbone = load_backbone(choice)
    check(backbone)
    shape, spec = backbone.measure(), backbone.spec
    ranks.require_same(spec.weights_hash, f"weights for {choice.name}")

    def checked() -> Dataset:
        dataset = survey(listed, spec.preprocessing, decodes=True)  # no epoch should meet a broken file
        strict = arguments.get("strict", False)
        refuse_skipped(dataset.root, dataset.skipped, strict=strict, any_left=bool(dataset.items))
        report_skipped(dataset.skipped)
        dataset = assign_splits(dataset, carving)
        announce_splits(dataset, carving)
        return dataset

    dataset = ranks.on_first(checked)
    material = Material(
        path=source.path,
        dataset=dataset,
        backbone=spec,
        shape=shape,
        samples=sample_images(dataset, spec.preprocessing),
        embedded_backbone=checkpoints.serialise(backbone.model) if spec.needs_embedding else None,
    )
    return material, backbone


def behind_cache(path: Path, root: str | None, ranks: Ranks, check: Check) -> tuple[Material, Backbone]:
    """The very images and weights that the cache was made from."""
    material = Material.of_cache(path)
    backbone = restore_backbone(material.backbone, material.embedded_backbone)
    check(backbone)
    dataset = replace(material.dataset, root=Path(root).resolve()) if root else material.dataset
    ranks.on_first(lambda: _require_unchanged(dataset, material))
    return replace(material, dataset=dataset), backbone


def _require_unchanged(dataset: Dataset, material: Material) -> None:
    if not dataset.root.is_dir():
        raise MpcacheError(
            f"Live training needs the images of {material.path}, and {dataset.root} is not a folder. "
            "If they have moved, give their folder with --root."
        )
    found = survey(replace(dataset, skipped=[]), material.backbone.preprocessing, dataset)
    recorded = {item.path: item.content for item in dataset.items}
    faults = {
        "Missing or unreadable": [skip.path for skip in found.skipped],
        "Edited": [item.path for item in found.items if item.content != recorded[item.path]],
    }
    if problems := [f"{kind}: {some_of(paths, 10)}" for kind, paths in faults.items() if paths]:
        raise MpcacheError(
            f"The images in {dataset.root} are not those of {material.path}. {'. '.join(problems)}. If they "
            "have moved, give their folder with --root; if they were meant to change, run "
            "`mpcache extract` again."
        )
