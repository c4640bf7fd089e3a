"""The whole of `fit`: extract, study, score, export and report, in one folder and within one limit."""

import math
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import restore_backbone
from mpcache.cache.layout import Layout
from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import ExecutionConfig, ExtractConfig
from mpcache.config.setting import given_values
from mpcache.config.training import TrainConfig
from mpcache.data.checks import dataset_warnings, require_validation
from mpcache.data.dataset import Dataset
from mpcache.data.sources import Source
from mpcache.data.splits import HoldOut, assign_splits
from mpcache.errors import MpcacheError, flag
from mpcache.export.exporter import export_run
from mpcache.export.targets import FOR_CPU, resolve_target
from mpcache.extraction.extractor import Extraction, start_extraction
from mpcache.heads import HEADS
from mpcache.model.accuracy_check import AccuracyCheck
from mpcache.report.documents import REFERENCE, report_on
from mpcache.report.rows import ResultRow
from mpcache.runs.run import PAGE, Run
from mpcache.runtime import files
from mpcache.runtime.devices import Hardware
from mpcache.runtime.progress import OutOfTimeError, log, silenced, time_limit, warn
from mpcache.runtime.ranks import Ranks
from mpcache.specs import Json
from mpcache.study.backbone_choice import choose_backbone, is_left_to_fit
from mpcache.study.blending import Recipe
from mpcache.study.candidates import Candidate, hash_items, hash_values
from mpcache.study.comparison import changes_since
from mpcache.study.folder import CACHE, FIT, MODEL, FitFolder, class_warnings
from mpcache.study.planning import BackboneCost, Workload, faster_extraction, with_storage_that_fits
from mpcache.study.probe_settings import probe_config
from mpcache.study.study import NO_TIME, Study
from mpcache.tasks import Task
from mpcache.training.fitting import Listener

DEFAULT_HEAD = "mp"
PREFERRED_TUNINGS = ("lora", "psrp", "ssf")

SECONDS_AFTER_EXTRACTION = 600  # if no limit is given
REPORT_SECONDS = 3
TIME_OF_A_HEAD = 0.2  # of the time that is left, so that no slow head crowds out the tunings
TIME_FOR_OTHER_TESTS = 0.1  # of the limit; the losers' test metrics decide nothing
GRACE = 0.08  # of the limit: extraction or the winner's test may overrun by this, and not be lost

# Of a model's time in PyTorch, its file takes at least the first; of the file's, one in int8 the second.
QUICKEST_EXPORT = 0.5
INT8_AT_BEST = 0.55
QUICKER = 0.9
EXPORTS_FOR_A_LATENCY = 3

OF_ONE_CALL = ("time_limit", "max_latency", "refit")  # no finished run depends on these
ONLY_FOR_TRAINING = ("seed", "balance", "samples")
REMEMBERED = (*ONLY_FOR_TRAINING, "precision", "flip")  # as the cache remembers the settings of extraction
FOR_TRAINING = (*REMEMBERED, *ExecutionConfig.settings())


def head_candidates(layout: Layout, task: Task) -> Iterator[Json]:
    """The heads that follow the linear probe and mp, as changes to `probe`'s defaults."""
    has_ridge = task.name in HEADS["ridge"].tasks
    if has_ridge:
        yield {"head": "ridge"}
    for block in reversed(layout.block_numbers):
        yield {"blocks": block}
    if has_ridge and len(layout.blocks) > 1:  # the last stage would pool them to its few tokens
        yield {"head": "ridge", "blocks": list(layout.block_numbers)}
    if layout.blocks:
        every_block = [*layout.block_numbers, layout.depth]
        yield {"blocks": every_block}
        if has_ridge:
            yield {"head": "ridge", "blocks": every_block}


def tuning_candidates(layout: Layout, supported: list[str]) -> Iterator[Json]:
    """The preferred tuning from each cached block, the latest first; then another; then the first live."""
    first, *second = [name for name in PREFERRED_TUNINGS if name in supported][:2] or ["bias"]
    cached = [] if layout.is_compact else layout.block_numbers
    blocks: list[int | None] = [*reversed(cached)] or [None]
    for block in blocks:
        yield {"tune": first, "from_block": block}
    for name in second:
        yield {"tune": name, "from_block": blocks[0]}
    if cached:
        yield {"tune": first, "from_block": None}


def _validation_figures(row: ResultRow) -> Json:
    record = row.run.record
    images = row.dataset.split_sizes["val"]
    return {"images": images, "metrics": record.metrics["val"], "interval": record.intervals["val"]}


class Fit:
    def __init__(
        self, source: Source, given: Json, path: Path, started: float, listener: Listener | None
    ) -> None:
        """`given` holds the user's arguments. The limit counts from `started`, a `time.monotonic()`."""
        self.source = source
        self.given = given
        self.started = started
        # As in probe, the seed leaves the held-out split and the views alone.
        for_extraction = {name: value for name, value in given.items() if name not in ONLY_FOR_TRAINING}
        self.config = ExtractConfig.of(for_extraction)
        self.training = {name: given[name] for name in FOR_TRAINING if given.get(name, "auto") != "auto"}
        TrainConfig.build(self.training)  # checks the values before the long part
        self.hardware = Hardware.of(self.config.execution, Ranks())
        device = self.config.execution.device
        self.runtime_device = "cpu" if device == "mps" else device
        self.target = resolve_target(None, self.runtime_device)  # a missing provider is refused here
        self.folder = FitFolder(path, FIT, self.config.execution.force)
        self.study = Study(
            self.hardware,
            self.folder,
            compares=True,
            default=DEFAULT_HEAD,
            seconds_left=self._seconds_for_work,
            listener=listener,
        )
        self.limit = given.get("time_limit", math.inf)
        self.end = started + self.limit
        self.most_ms = given.get("max_latency", math.inf)
        self.refits = given.get("refit", True)
        self.cost: BackboneCost
        self._for_refits = 0.0  # the seconds that are set aside
        self._reading_warnings: list[str] = []  # those of extraction that the cache cannot repeat

    def run(self) -> Json:
        with self.folder.claimed():
            if not self.folder.force:
                record = self.folder.record
                self.training = {name: record[name] for name in REMEMBERED if name in record} | self.training
            cache = self._given_cache() if self.source.is_cache else self._extracted_cache()
            if math.isinf(self.limit):
                self.limit = SECONDS_AFTER_EXTRACTION
                self.end = time.monotonic() + SECONDS_AFTER_EXTRACTION
            self._train(cache)
            return self._ship(cache)

    def _train(self, cache: Source) -> None:
        study = self.study
        data = study.inputs.cached(cache)
        assert data.cache
        require_validation(data.dataset, cache)
        default = self._candidate(cache, {}, time_fraction=1)
        self.folder.clear_unless(hash_values(study.inputs.hash(default), self.training.get("flip")))
        study.add(self._candidate(cache, {"head": REFERENCE}))  # whatever the time, there has to be a model
        study.add(default)
        for changes in head_candidates(data.cache.layout, data.dataset.task):
            study.add(self._candidate(cache, changes, TIME_OF_A_HEAD))
        study.cross_validate(TIME_OF_A_HEAD)
        for number, changes in enumerate(tuning_candidates(data.cache.layout, self.cost.tunings)):
            self._set_time_aside()
            study.add(replace(self._candidate(cache, changes, time_fraction=1), may_shorten=number == 0))
        # A tuning that helps, and that had all its epochs, may gain from twice as many.
        for run in (row.run for row in self._set_time_aside()):
            if not run.tuning or "epochs" in run.path.name:
                continue
            epochs = 2 * run.record.settings["epochs"]
            changes = {"tune": run.tuning, "from_block": run.from_block, "epochs": epochs}
            longer = self._candidate(cache, changes, time_fraction=1)
            study.add(replace(longer, name=f"{longer.name}-{epochs}epochs"))
        self._for_refits = 0

    def _set_time_aside(self) -> Recipe:
        """Keep what time there is to refit and to judge what would be shipped now. Return that."""
        self._for_refits = 0
        recipe = self.study.recipe(self.most_ms / QUICKEST_EXPORT)
        refits = sorted(map(self.study.refit_seconds, recipe)) if self.refits else []
        for seconds in (*refits, self.study.seconds_to_estimate(recipe) or 0):
            if seconds < self.study.seconds_to_train():
                self._for_refits += seconds
        return recipe

    def _candidate(self, cache: Source, changes: Json, time_fraction: float | None = None) -> Candidate:
        settings = self.training | changes | {"refit": False}
        is_live = changes.get("tune") and not changes["from_block"]
        if not is_live:  # only a live training reads the images
            settings["flip"] = None
        elif self.source.is_cache:
            settings["root"] = self.given.get("root")
        config = probe_config(cache, given_values(settings))
        return Candidate(config.name, cache, config, time_fraction=time_fraction)

    def _seconds_left(self) -> float:
        return self.end - time.monotonic() - REPORT_SECONDS

    def _seconds_for_work(self) -> float:
        exports = 1 if math.isinf(self.most_ms) else EXPORTS_FOR_A_LATENCY
        return self._seconds_left() - exports * self.cost.export_seconds - self._for_refits

    def _given_cache(self) -> Source:
        if fixed := sorted(ExtractConfig.settings().keys() & self.given.keys() - {*FOR_TRAINING, "root"}):
            raise MpcacheError(
                f"{flag(fixed[0])} was fixed when {self.source} was extracted. To change it, give the images."
            )
        data = self.study.inputs.cached(self.source)
        assert data.cache
        require_validation(data.dataset, self.source)
        self.folder.refuse_unrelated(data.dataset)
        backbone = restore_backbone(data.backbone, data.embedded_backbone)
        self.cost = BackboneCost.measure(backbone, data.cache.layout.precision, self.hardware.device)
        self._require_time(backbone)
        self._begin(self._command_hash(data.dataset, backbone))
        warn(data.warnings(bool(self.training.get("balance"))))
        return self.source

    def _extracted_cache(self) -> Source:
        path = self.folder.path / CACHE
        seconds = self.end + GRACE * self.limit - time.monotonic()
        try:
            with time_limit(seconds), start_extraction(self.source, self.config, path) as extraction:
                self._plan(extraction)
                warnings = extraction.run()["warnings"]
        except OutOfTimeError:
            raise MpcacheError(
                f"Extraction is too slow for --time-limit {self.limit:g}. Run the same command again to go "
                "on from here, or give it more time."
            ) from None
        cache = replace(self.source, path=path)
        repeated = dataset_warnings(self.study.inputs.cached(cache).dataset)
        self._reading_warnings = [warning for warning in warnings if warning not in repeated]
        return cache

    def _plan(self, extraction: Extraction) -> None:
        """Refuse what cannot work before anything is written, and choose the middle blocks."""
        extraction.keeps_pool = False
        config = extraction.config
        dataset = extraction.dataset
        backbone = extraction.backbone
        path = extraction.store.path
        if self.training.get("balance") and not dataset.task.has_classes:
            raise MpcacheError(f"--balance is for classes, and {self.source} has regression targets.")
        if config.reading.val_fraction == 0 and not dataset.split("val"):
            raise MpcacheError("fit chooses on a validation split. Give a --val-fraction above 0.")
        self.cost = BackboneCost.measure(backbone, config.cache.precision, self.hardware.device)
        command = self._command_hash(extraction.readable, backbone)
        resumes = self.folder.force and self.folder.receipt.unfinished == command
        chosen = self.folder.record.get("backbone") if resumes else None
        if is_left_to_fit(extraction):
            chosen = choose_backbone(
                extraction, self.cost.seconds_per_image, self.limit, self.most_ms, chosen
            )
        if extraction.backbone is not backbone:
            backbone = extraction.backbone
            self.cost = BackboneCost.measure(backbone, config.cache.precision, self.hardware.device)
        extraction.config = with_storage_that_fits(extraction)
        if self.folder.force and self.folder.receipt.unfinished:
            extraction.resumes = resumes
        self._require_time(backbone, Workload.of(extraction))
        with silenced():  # extraction will tell how it holds them out
            held_out = assign_splits(extraction.readable, HoldOut(fraction=config.reading.val_fraction))
            require_validation(held_out, self.source)
        if files.is_vacant(path):  # otherwise, the cache itself refuses other images
            self.folder.refuse_unrelated(extraction.readable)
        extraction.check()
        self._begin(command, backbone=chosen)

    def _command_hash(self, dataset: Dataset, backbone: Backbone) -> str:
        arguments = {name: value for name, value in self.given.items() if name not in OF_ONE_CALL}
        return hash_values(arguments, hash_items(dataset), backbone.spec.weights_hash)

    def _begin(self, command: str, **choices: object) -> None:
        self.folder.remember(**{name: self.training.get(name) for name in REMEMBERED}, **choices)
        if self.folder.force:
            self.folder.start_afresh(command)

    def _require_time(self, backbone: Backbone, workload: Workload | None = None) -> None:
        others = time.monotonic() - self.started + self.cost.export_seconds + REPORT_SECONDS
        extraction = workload.seconds(workload.missing, self.cost.seconds_per_image) if workload else 0
        if extraction + others <= self.limit:
            return
        message = (
            f"--time-limit {self.limit:g} is too short: extraction needs about {extraction:,.0f} s, and "
            f"starting and exporting {others:,.0f} s. Leave it out, or allow time for training too."
        )
        if workload and extraction:
            seconds = self.limit - others
            message += " " + faster_extraction(workload, backbone, self.cost, seconds, self.hardware.device)
        raise MpcacheError(message)

    def _changes(self, previous: Path, best: ResultRow, cache: Source, warnings: list[str]) -> Json | None:
        """Compare the winner with the model that it supersedes, or add the reason why not to the warnings."""
        features = self.study.inputs.cached(cache).cache
        try:
            with time_limit(self._seconds_left() + GRACE * self.limit):
                return changes_since(Run.load(previous), best, features, str(self.hardware.device))
        except (MpcacheError, OutOfTimeError) as error:
            warnings.append(f"The model in {previous} is not compared with this one. {str(error) or NO_TIME}")
            return None

    def _exported(self, cache: Source, path: Path) -> tuple[Recipe, ResultRow, Json]:
        """Finish and export the best model. Under a latency limit, try quicker ones until a file fits."""
        study = self.study
        allowed = self.most_ms / QUICKEST_EXPORT  # in PyTorch, as the rows have it
        too_slow: list[Recipe] = []
        latencies: dict[str, float] = {}
        while True:
            while (recipe := study.recipe(allowed)) in too_slow and allowed >= study.least_ms:
                allowed *= QUICKER
            if recipe in too_slow:
                nearest = min(latencies, key=latencies.__getitem__)
                raise MpcacheError(
                    f"No model answers within --max-latency {self.most_ms:g}. The nearest is {nearest}, at "
                    f"{latencies[nearest]:.1f} ms. Allow that, or give a smaller --img-size with --force."
                )
            best = study.finish(recipe, self.refits)
            log.info("Chose %s.", best.run.path.name)
            check = self._export(best, cache, path)
            if math.isinf(self.most_ms) or check["latency_ms"]["1"] <= self.most_ms:
                return recipe, best, check
            latency = check["latency_ms"]["1"]
            log.info("It takes %.1f ms, which is over --max-latency.", latency)
            latencies[best.run.path.name + (" in int8" if check["accuracy"] else "")] = latency
            too_slow.append(recipe)
            # The next must be quicker by as much as this one missed, or be the quickest if time is short.
            needed = min(QUICKER, self.most_ms / latency / (1 if check["accuracy"] else INT8_AT_BEST))
            has_time = self._seconds_left() > 2 * self.cost.export_seconds
            allowed = min(allowed, best.run.record.latency_ms or 0) * needed * has_time

    def _export(self, row: ResultRow, cache: Source, path: Path) -> Json:
        """Export the row's run, and again in int8 if that could bring it within the latency."""
        run = row.run
        device = self.runtime_device
        options: Json = {"target": self.target, "novelty": bool(run.novelty), "device": device, "force": True}
        check = export_run(run, path, lambda: row.dataset, **options)
        if math.isinf(self.most_ms) or self.target != FOR_CPU:
            return check
        if not self.most_ms < check["latency_ms"]["1"] <= self.most_ms / INT8_AT_BEST:
            return check
        reading = SourceConfig(root=self.config.reading.root if self.source.is_cache else None)
        # If it loses too much accuracy or takes too long, the first file stays.
        with suppress(MpcacheError, OutOfTimeError), time_limit(self._seconds_left() + GRACE * self.limit):
            accuracy = AccuracyCheck(run, cache, reading, with_test=False, device=device)
            return export_run(run, path, lambda: row.dataset, int8_check=accuracy, **options)
        return check

    def _ship(self, cache: Source) -> Json:
        """Export and test the winner, test the others as far as time allows, and write the report."""
        study = self.study
        warnings = []
        model = self.folder.path / MODEL
        with files.scratch_beside(model) as scratch:
            recipe, best, check = self._exported(cache, scratch)
            self.cost = self.cost._replace(export_seconds=0)  # no more time is kept for that
            run = best.run
            if not study.score_test(best, self._seconds_left() + GRACE * self.limit):
                warnings.append(
                    "There was no time to score the test split. Run the same command again to do so."
                )
            in_turn = study.estimate(recipe, best)
            rows = sorted(study.rows.values(), key=lambda row: row.run.record.training_seconds)
            end = time.monotonic() + min(self._seconds_left(), TIME_FOR_OTHER_TESTS * self.limit)
            for row in rows:
                study.score_test(row, end - time.monotonic())
                if "test" not in run.splits:  # the report compares all rows on the winner's split
                    row.run.splits.pop("test", None)

            form = self.target + (" in int8" if check["accuracy"] else "")
            previous = self.folder.supersede(run, form)
            warnings += class_warnings(previous, run.classes)
            changed = self._changes(previous, best, cache, warnings) if previous else None
            warn(warnings)
            data_warnings = study.inputs.cached(cache).report_warnings(run.record.is_balanced)
            warnings = self._reading_warnings + data_warnings + warnings
            references = {str(cache): study.rows[REFERENCE]}
            entries: Json = {
                "model": str(model),
                "previous": str(previous) if previous else None,
                "changes": changed,
                "left_out": study.left_out,
                "groups": run.record.groups,
                "refitted": bool(run.record.settings["refit"]),
                "cross_validated": in_turn and _validation_figures(in_turn),
                "max_latency": None if math.isinf(self.most_ms) else self.most_ms,
                "int8": check["accuracy"],
            }
            results, report = report_on(rows, best, warnings, references, in_turn, **entries)
            exported = {path.name: path for path in scratch.parent.glob(f"{MODEL}*")}
            self.folder.ship(run, form, {**exported, **report})
        external_data = check["external_data"] and f"{model}.data"
        record = (in_turn or best).run.record
        return results | {
            "metrics": record.metrics,
            "metrics_by_target": record.metrics_by_target,
            "run": str(run.path),
            "cache": str(cache),
            "report": str(self.folder.path / PAGE),
            "export": check | {"model": str(model), "external_data": external_data},
            "skipped": [skip._asdict() for skip in best.dataset.skipped],
            "seconds": time.monotonic() - self.started,
        }
