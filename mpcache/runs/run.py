"""A run: a folder with all that is needed to predict and export, and nothing that can execute. No torch."""

import hashlib
import io
import json
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Self

import numpy as np
import safetensors.numpy

from mpcache.cache.codec import Basis
from mpcache.data.dataset import Dataset, Skipped, among_hashes, short_hashes
from mpcache.data.groups import are_related, describe_groups, group_numbers
from mpcache.errors import MpcacheError, shortlist
from mpcache.metrics.abstention import confidence_thresholds
from mpcache.metrics.scores import Scored, calibration_error, estimate, interval
from mpcache.runtime import paths
from mpcache.runtime.outputs import FolderKind, Output, json_record
from mpcache.specs import (
    RUN_RECORD,
    BackboneSpec,
    FeatureShape,
    Json,
    check_classes,
    require_readable_version,
    to_json,
)
from mpcache.tasks import TASKS, Task
from mpcache.tasks.task import UNCHANGED, Serving

FORMAT_VERSION = 3
WEIGHTS = "weights.safetensors"
BACKBONE = "backbone.safetensors"
SAMPLES = "samples.safetensors"
NOVELTY = "novelty.safetensors"
PROJECTION = "projection.safetensors"
TOKENIZER = "tokenizer.json"
OUTCOMES = "outcomes.npz"
PAGE = "report.html"
RESULTS_JSON = "results.json"
RESULTS_CSV = "results.csv"
CLASSES_CSV = "classes.csv"
REPORT_FILES = (PAGE, RESULTS_JSON, RESULTS_CSV, CLASSES_CSV)
SERIES = "series.json"  # in a folder of runs
FIT_RECORD = "fit.json"
FIT_RUNS = "runs"
RUN = FolderKind(
    "a run",
    record=RUN_RECORD,
    keys=("format_version", "head", "backbone", "sha256"),
    names=(RUN_RECORD, WEIGHTS, BACKBONE, SAMPLES, NOVELTY, PROJECTION, TOKENIZER, OUTCOMES, *REPORT_FILES),
)

ONE_PER_OUTPUT = ("classifier.bias", "second_order.bias", "class_weights")  # each head has one of these
BACKBONE_PREFIX = "backbone."  # of the names of the weights that a tuning trained
PATH_SETTINGS = ("source", "root", "backbone", "weights", "init", "cache_dir")


@dataclass(kw_only=True)
class Record:
    """How a run was trained, and how well it did. No prediction depends on this."""

    mode: str
    trainable_parameters: int
    metrics: Json = field(default_factory=dict)  # by split
    metrics_by_target: Json | None = None
    intervals: Json = field(default_factory=dict)  # of each split's headline metric
    baseline: Json = field(default_factory=dict)  # the metrics of always giving the commonest answer
    clean: Json = field(default_factory=dict)  # the metrics of the images that are unrelated to training
    groups: Json | None = None
    calibration: Json | None = None
    thresholds: list[Json] | None = None
    choices: Json = field(default_factory=dict)  # what was chosen on validation
    cached: Json | None = None  # the same head's validation metrics without the tuning
    pruning: Json | None = None
    samples: int = 0  # how many of the user's images it holds; only an earlier release stored any
    truncated: int | None = None  # how many texts were
    untrained: list[str] = field(default_factory=list)  # the classes that had no training image
    warnings: list[str] = field(default_factory=list)
    seconds: dict[str, float]
    settings: Json  # the arguments of `probe` that repeat the run
    path_keys: dict[str, str] = field(default_factory=dict)  # for the settings that were absolute paths
    inputs_hash: str | None = None  # by which a study knows that it need not train this again
    model_bytes: int | None = None
    latency_ms: float | None = None
    history: list[Json] = field(default_factory=list)
    versions: dict[str, str] = field(default_factory=dict)

    @property
    def worth(self) -> Json:
        """The entries that go with the metrics in every result."""
        return {"intervals": self.intervals, "baseline": self.baseline, "clean": self.clean}

    @property
    def seed(self) -> int:
        return self.settings["seed"]

    @property
    def is_balanced(self) -> bool:
        return bool(self.settings["balance"])

    @property
    def shows_samples(self) -> bool:
        return self.settings.get("samples", True)

    @property
    def training_seconds(self) -> float:
        return self.seconds["train"]


@dataclass(kw_only=True, eq=False)
class Run:
    path: Path = Path()  # where it was saved
    task: Task
    backbone: BackboneSpec
    shape: FeatureShape
    classes: list[str]
    head: str
    tuning: str | None
    record: Record
    tokenizer: str | None  # as JSON, if it reads text
    blocks: list[int] = field(default_factory=list)  # that the head reads; empty if it reads only the last
    bases: list[Basis] = field(default_factory=list)  # of each of those, if it learned from a compact cache
    head_options: Json = field(default_factory=dict)
    tuning_options: Json = field(default_factory=dict)
    from_block: int | None = None  # the tuning changed only the blocks after this one
    # The tuning's parameters that the head does not depend on, and that are not stored.
    unreached: list[str] = field(default_factory=list)
    serving: Serving = UNCHANGED
    weights: dict[str, np.ndarray] = field(default_factory=dict)
    novelty: dict[str, np.ndarray] = field(default_factory=dict)  # empty if it cannot give a novelty score
    # The first eight bytes of each training image's hash.
    trained_on: np.ndarray = field(default_factory=lambda: short_hashes([]))
    embedded_backbone: bytes | None = None
    splits: dict[str, Scored] = field(default_factory=dict)  # the outcome of each held-out image
    validation_outputs: np.ndarray | None = None  # the head's own, unless they are too many to keep
    on_folds: Scored | None = None  # each training image's outcome, from a model that lacked its fold
    skipped: list[Skipped] = field(default_factory=list)  # the files that training left out; not stored

    @property
    def temperature(self) -> float:
        return 1 / self.serving.scale[0]

    @property
    def needed_blocks(self) -> list[int]:
        """The blocks that a cache must have in place of the images."""
        return sorted({*self.blocks, self.from_block}) if self.from_block else self.blocks

    def find(self, setting: str) -> Path | None:
        """Find the file or folder that a setting named, if it still exists."""
        return paths.find(self.record.settings[setting], self.record.path_keys.get(setting), self.path)

    def set_outcomes(self, splits: dict[str, Scored], dataset: Dataset) -> None:
        """Take these outcomes, and record all that follows from them."""
        record = self.record
        self.splits = splits
        classes = self.classes
        record.metrics = {name: scored.metrics_on(dataset, name, classes) for name, scored in splits.items()}
        if not self.task.has_classes:
            record.metrics_by_target = {name: scored.by_target(classes) for name, scored in splits.items()}
            return
        errors = {
            name: {stage: calibration_error(bins) for stage, bins in scored.reliability().items()}
            for name, scored in splits.items()
        }
        record.calibration = {
            "temperature": self.temperature,
            "shifted": any(self.serving.shift),
            "error": errors,
        }
        record.thresholds = confidence_thresholds({name: scored.answers for name, scored in splits.items()})

    def assess(self, dataset: Dataset, seen: np.ndarray | None = None) -> None:
        """Record what the metrics are worth. The `seen` hashes were trained on, whatever their split."""
        record = self.record
        record.groups = describe_groups(dataset)
        record.baseline = {name: scored.baseline for name, scored in self.splits.items()}
        record.intervals = {}
        record.clean = {}
        for name, scored in self.splits.items():
            items = dataset.split(name)
            headline = estimate(self.task, [scored.outcomes], scored.targets, group_numbers(items))
            record.intervals[name] = interval(headline)
            is_refitted = name == "test" and record.settings.get("refit")
            is_clean = ~are_related(
                items, dataset.split("train") + (dataset.split("val") if is_refitted else [])
            )
            if seen is not None:
                is_clean &= ~are_related(items, among_hashes(dataset.items, seen))
            if name != "train" and not is_clean.all():
                metrics = scored[is_clean].metrics if is_clean.any() else None
                record.clean[name] = {"images": int(is_clean.sum()), "of": len(items), "metrics": metrics}

    def save(self, output: Output, report: dict[str, bytes] | None = None) -> None:
        self.path = output.path
        no_images = np.zeros((0, *self.backbone.preprocessing.shape), np.uint8)  # its shape guards run.json
        contents = {
            WEIGHTS: safetensors.numpy.save(self.weights),
            SAMPLES: safetensors.numpy.save({"images": no_images, "trained_on": self.trained_on}),
        }
        if self.tokenizer:
            contents[TOKENIZER] = self.tokenizer.encode()
        if self.novelty:
            contents[NOVELTY] = safetensors.numpy.save(self.novelty)
        if self.bases:
            arrays = {
                f"{part}.{name}": values
                for part, basis in enumerate(self.bases)
                for name, values in basis._asdict().items()
            }
            contents[PROJECTION] = safetensors.numpy.save(arrays)
        if self.embedded_backbone is not None:
            contents[BACKBONE] = self.embedded_backbone
        description = {
            "format_version": FORMAT_VERSION,
            "task": self.task.name,
            "head": {"name": self.head, "options": self.head_options},
            "tuning": {"name": self.tuning, "options": self.tuning_options, "unreached": self.unreached},
            "output": self.serving._asdict(),
            "backbone": to_json(self.backbone) | {"name": paths.without_absolute_paths(self.backbone.name)},
            "shape": to_json(self.shape),
            "blocks": self.blocks,
            "from_block": self.from_block,
            "classes": self.classes,
            **self._stored_record(),
            "sha256": {name: hashlib.sha256(content).hexdigest() for name, content in contents.items()},
        }
        contents[RUN_RECORD] = json.dumps(description, indent=2).encode() + b"\n"
        if self.record.inputs_hash:
            contents[OUTCOMES] = self._stored_outcomes()
        output.write(contents | (report or {}))

    @classmethod
    def load(cls, path: Path) -> Self:
        """Load a run or, from the folder of a fit, the run that it shipped."""
        if (path / FIT_RECORD).is_file():
            path = shipped_run(path)
        _require_run(path)
        try:
            return cls._read(path)
        except (AttributeError, FileNotFoundError, KeyError, TypeError, ValueError) as error:
            raise MpcacheError(
                f"The run {path} is damaged ({type(error).__name__}: {error}). "
                "Restore it from a copy, or run `mpcache probe` again."
            ) from None

    def load_outcomes(self, dataset: Dataset) -> None:
        """Read the outcomes that a study has saved with the run, on this very dataset."""
        with np.load(self.path / OUTCOMES, allow_pickle=False) as arrays:
            self.validation_outputs = arrays.get("validation_outputs")
            if "on_folds" in arrays:
                self.on_folds = Scored(self.task, dataset.targets(dataset.split("train")), arrays["on_folds"])
            for name in self.record.metrics:
                targets = dataset.targets(dataset.split(name))
                self.splits[name] = Scored(self.task, targets, arrays[name])

    @classmethod
    def _read(cls, path: Path) -> Self:
        stored = json.loads((path / RUN_RECORD).read_bytes())
        require_readable_version(path, stored["format_version"], FORMAT_VERSION)
        backbone = BackboneSpec.from_json(stored["backbone"])

        def checked(name: str) -> bytes:
            content = (path / name).read_bytes()
            if hashlib.sha256(content).hexdigest() != stored["sha256"][name]:
                raise ValueError(f"{name} is not as it was written")
            return content

        samples = safetensors.numpy.load(checked(SAMPLES))
        shape = samples["images"].shape[1:]
        if shape != backbone.preprocessing.shape:
            raise ValueError(f"it was trained on images of {shape[0]} pixels, not its crop size")
        stored["samples"] = len(samples["images"])
        recorded = {entry.name: stored[entry.name] for entry in fields(Record) if entry.name in stored}
        run = cls(
            path=path,
            task=TASKS[stored["task"]],
            blocks=stored.get("blocks", []),
            from_block=stored.get("from_block"),
            backbone=backbone,
            shape=FeatureShape(**stored["shape"]),
            classes=stored["classes"],
            head=stored["head"]["name"],
            head_options=stored["head"]["options"],
            tuning=stored["tuning"]["name"],
            tuning_options=stored["tuning"]["options"],
            unreached=list(stored["tuning"]["unreached"]),
            serving=Serving(*(list(map(float, stored["output"][name])) for name in Serving._fields)),
            record=Record(**recorded),
            weights=safetensors.numpy.load(checked(WEIGHTS)),
            novelty=safetensors.numpy.load(checked(NOVELTY)) if NOVELTY in stored["sha256"] else {},
            trained_on=samples["trained_on"],
            embedded_backbone=checked(BACKBONE) if backbone.needs_embedding else None,
            tokenizer=checked(TOKENIZER).decode() if backbone.reads_text else None,
        )
        if PROJECTION in stored["sha256"]:
            arrays = safetensors.numpy.load(checked(PROJECTION))
            parts = range(len(run.shape.widths))
            run.bases = [Basis(arrays[f"{part}.mean"], arrays[f"{part}.axes"]) for part in parts]
        run._check_against_tensors()
        return run

    def _check_against_tensors(self) -> None:
        """run.json has no digest, so that classes can be renamed. An edit must still fit the tensors."""
        outputs = next((len(self.weights[name]) for name in ONE_PER_OUTPUT if name in self.weights), None)
        check_classes(self.classes, outputs)
        scales = 1 if self.task.has_classes else len(self.classes)
        if len(self.serving.scale) != scales or len(self.serving.shift) not in (scales, len(self.classes)):
            raise ValueError(f"its output scale does not fit a {self.task} model")
        numbers = self.blocks if self.from_block is None else [*self.blocks, self.from_block]
        if not all(type(number) is int and number > 0 for number in numbers):
            raise ValueError("its blocks are not whole numbers from 1 on")

    def _stored_record(self) -> Json:
        record: Json = asdict(self.record) | {"samples": 0}
        settings = record["settings"]
        for name in PATH_SETTINGS:
            if name in settings and Path(settings[name]).is_absolute():
                settings[name], record["path_keys"][name] = paths.hide(Path(settings[name]), self.path)
        return record | {"warnings": paths.without_absolute_paths(record["warnings"])}

    def _stored_outcomes(self) -> bytes:
        arrays = {name: scored.stages for name, scored in self.splits.items()}
        if self.validation_outputs is not None:
            arrays["validation_outputs"] = self.validation_outputs
        if self.on_folds:
            arrays["on_folds"] = self.on_folds.stages
        file = io.BytesIO()
        np.savez(file, allow_pickle=False, **arrays)
        return file.getvalue()


def shipped_run(fit: Path) -> Path:
    """The folder of the run that a fit has exported."""
    record = json_record(fit / FIT_RECORD, ()) or {}
    results = json_record(fit / RESULTS_JSON, ("best",))  # an earlier release named it only there
    name = record.get("shipped")
    if results and not name:
        name = Path(results["best"]["run"]).name
    if not name:
        raise MpcacheError(f"{fit} has no model yet. Run the same `mpcache fit` command again.")
    return fit / name if "/" in name else fit / FIT_RUNS / name


def is_run(path: Path) -> bool:
    return (path / RUN_RECORD).is_file() or (path / FIT_RECORD).is_file()


def unfinished_folder(run: Path) -> Path:
    return Path(f"{run.resolve()}.unfinished")


def _require_run(path: Path) -> None:
    if (path / RUN_RECORD).is_file():
        return
    if unfinished_folder(path).is_dir():
        raise MpcacheError(f"{path} is unfinished. Run the same `mpcache probe` command again.")
    if runs := sorted(str(record.parent) for record in path.glob(f"[!.]*/{RUN_RECORD}")):
        raise MpcacheError(f"{path} is a series or a comparison. Give one of its runs: {shortlist(runs, 3)}.")
    problem = f"is not a run: it has no {RUN_RECORD}" if path.exists() else "does not exist"
    raise MpcacheError(f"{path} {problem}. Make a run with `mpcache probe`.")
