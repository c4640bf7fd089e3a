"""The whole of `fit`: extract, search, score, export and report, in one folder and within one limit."""

import math
import os
import time
from pathlib import Path

from mpcache import files
from mpcache.backbones.backbone import Backbone
from mpcache.backbones.loading import restore_backbone
from mpcache.cache.formats import store_at
from mpcache.cache.reader import Cache
from mpcache.config.jobs import ExecutionConfig, ExtractConfig
from mpcache.config.training import TrainConfig
from mpcache.data.checks import dataset_warnings
from mpcache.data.dataset import Dataset
from mpcache.deadline import OutOfTimeError, time_limit
from mpcache.devices import Hardware
from mpcache.errors import MpcacheError, flag
from mpcache.experiments.best_model.finished import Finished
from mpcache.experiments.best_model.planning import (
    BackboneFacts,
    Workload,
    faster_extraction,
    with_middle_blocks,
)
from mpcache.experiments.best_model.search import CandidateSearch
from mpcache.experiments.comparison import REFERENCE, report_of
from mpcache.experiments.input_hashes import hash_of
from mpcache.export.exporter import export_run
from mpcache.extraction.extractor import extract_features
from mpcache.overwriting import json_record
from mpcache.progress import log, warn
from mpcache.ranks import Ranks
from mpcache.report import documents
from mpcache.report.rows import ResultRow, Trial
from mpcache.specs import Json

MARKER, CACHE, RUNS, MODEL = "fit.json", "cache.zarr", "runs", "model.onnx"
SECONDS_AFTER_EXTRACTION = 600  # if no limit is given
REPORT_SECONDS = 3
GRACE = 0.08  # the share of the limit by which extraction or the winner's test may overrun, and not be lost
SHARE_FOR_OTHER_TESTS = 0.1  # of the limit; the losers' test figures decide nothing
ONLY_FOR_TRAINING = ("seed", "balance", "samples")
REMEMBERED = (*ONLY_FOR_TRAINING, "precision")  # as the cache remembers the settings of extraction
FOR_TRAINING = (*REMEMBERED, *ExecutionConfig.settings())


class Pipeline:
    def __init__(self, given: Json, folder: Path, started: float) -> None:
        """`given` holds the user's arguments. The limit counts from `started`, a `time.monotonic()`."""
        self.given, self.folder, self.started = given, folder, started
        # As in probe, the seed leaves the held-out split and the views alone.
        self.config = ExtractConfig.of(
            {name: v for name, v in given.items() if name not in ONLY_FOR_TRAINING}
        )
        self.training = {name: given[name] for name in FOR_TRAINING if given.get(name, "auto") != "auto"}
        TrainConfig.build(self.training)  # checks the values before the long part
        self.hardware = Hardware.of(self.config.execution, Ranks())
        self.limit = given.get("time_limit", math.inf)
        self.end = started + self.limit
        self.facts: BackboneFacts
        self._reading_warnings: list[str] = []  # those of extraction that the cache cannot repeat

    def run(self) -> Json:
        with files.sole_writer(self.folder):
            existed = self.folder.exists()
            self._claim()
            try:
                return self._fit()
            finally:
                if os.listdir(self.folder) == [MARKER]:  # it was refused
                    files.remove(self.folder / MARKER if existed else self.folder)

    def _fit(self) -> Json:
        is_given = files.is_cache_path(self.config.source)
        cache = self._given_cache() if is_given else self._extracted_cache()
        if math.isinf(self.limit):
            self.limit, self.end = SECONDS_AFTER_EXTRACTION, time.monotonic() + SECONDS_AFTER_EXTRACTION
        moved = {"root": self.given["root"]} if is_given and "root" in self.given else {}
        settings = self.training | moved | {"source": str(cache)}
        search = CandidateSearch(settings, self.folder / RUNS, self._seconds_for_work)
        self._write_marker(unfinished=self._command_hash)
        if is_given:  # otherwise, extraction has shown these
            warn(search.data.warnings(bool(self.training.get("balance"))))
        best = search.run(self.facts.tunings)
        log.info("Chose %s.", best.name)
        return self._finish(search, best)

    def _seconds_left(self) -> float:
        return self.end - time.monotonic() - REPORT_SECONDS

    def _seconds_for_work(self) -> float:
        return self._seconds_left() - self.facts.export_seconds

    def _claim(self) -> None:
        """Take a new folder, or the settings of the fit that wrote this one."""
        if files.is_vacant(self.folder):
            self._write_marker()
        record = json_record(self.folder / MARKER, ("format_version", "command"))
        if record is None:
            raise MpcacheError(
                f"{self.folder} exists, and `mpcache fit` did not write it. Choose another output with -o."
            )
        documents.require_known_format(self.folder / MARKER, record)
        if record.get("unfinished") == self._command_hash:  # its --force has done its work, so this resumes
            self.config = ExtractConfig.of(self.config.requested | {"force": False})
            self.training["force"] = False
        if not self.config.execution.force:
            self.training = {name: record[name] for name in REMEMBERED if name in record} | self.training

    @property
    def _command_hash(self) -> str:
        return hash_of({name: value for name, value in self.given.items() if name != "time_limit"})

    def _write_marker(self, **state: str) -> None:
        settings = {name: self.training[name] for name in REMEMBERED if name in self.training}
        files.write_whole(
            self.folder / MARKER, documents.versioned_json({"command": "mpcache fit", **settings, **state})
        )

    def _given_cache(self) -> Path:
        source = self.config.source
        if fixed := sorted(ExtractConfig.settings().keys() & self.given.keys() - {*FOR_TRAINING, "root"}):
            raise MpcacheError(
                f"{flag(fixed[0])} was fixed when {source} was extracted. To change it, give the images."
            )
        cache = Cache(source)
        backbone = restore_backbone(cache.layout.backbone, cache.embedded_weights())
        self.facts = BackboneFacts.measure(backbone, cache.layout.precision, self.hardware.device)
        self._require_time(backbone)
        return source

    def _extracted_cache(self) -> Path:
        try:
            with time_limit(self.end + GRACE * self.limit - time.monotonic()):
                warnings = extract_features(self.config, self.folder / CACHE, self._review)["warnings"]
        except OutOfTimeError:
            raise MpcacheError(
                f"Extraction is too slow for --time-limit {self.limit:g}. Run the same command again to go "
                "on from here, or give it more time."
            ) from None
        repeated = dataset_warnings(store_at(self.folder / CACHE).read_catalog().dataset)
        self._reading_warnings = [warning for warning in warnings if warning not in repeated]
        return self.folder / CACHE

    def _review(self, config: ExtractConfig, dataset: Dataset, backbone: Backbone) -> ExtractConfig:
        """Refuse what cannot work before the images are extracted, and choose the middle blocks."""
        if self.training.get("balance") and not dataset.task.has_classes:
            raise MpcacheError(f"--balance is for classes, and {config.source} has regression targets.")
        if config.reading.val_fraction == 0 and not dataset.split("val"):
            raise MpcacheError("fit chooses on a validation split. Give a --val-fraction above 0.")
        cache = self.folder / CACHE
        self.facts = BackboneFacts.measure(backbone, config.cache.precision, self.hardware.device)
        config = with_middle_blocks(config, backbone, len(dataset.items), cache)
        workload = Workload.of(config, dataset, backbone, self.hardware, cache) if dataset.items else None
        self._require_time(backbone, workload)
        return config

    def _require_time(self, backbone: Backbone, workload: Workload | None = None) -> None:
        others = time.monotonic() - self.started + self.facts.export_seconds + REPORT_SECONDS
        extraction = workload.seconds(workload.missing, self.facts.seconds_per_image) if workload else 0
        if extraction + others <= self.limit:
            return
        message = (
            f"--time-limit {self.limit:g} is too short: extraction needs about {extraction:,.0f} s, and "
            f"starting and exporting {others:,.0f} s. Leave it out, or allow time for training too."
        )
        if workload and extraction:
            available, device = self.limit - others, self.hardware.device
            message += f" {faster_extraction(workload, backbone, self.facts, available, device)}"
        raise MpcacheError(message)

    def _finish(self, search: CandidateSearch, best: Finished) -> Json:
        """Test and export the winner, test the others as far as time allows, and write the report."""
        of_cache, model = search.data.report_warnings(bool(self.training.get("balance"))), self.folder / MODEL
        warnings = self._reading_warnings + of_cache
        if not search.tester.score(best, self._seconds_for_work() + GRACE * self.limit):
            warnings.append("There was no time to score the test split. Run the same command again to do so.")
            warn(warnings[-1:])
        device = self.config.execution.device
        check = export_run(best.path, model, device="cpu" if device == "mps" else device, force=True)

        candidates = sorted(search.finished, key=lambda one: one.run.training["seconds"]["train"])
        end, rows = time.monotonic() + min(self._seconds_left(), SHARE_FOR_OTHER_TESTS * self.limit), {}
        for one in candidates:
            search.tester.score(one, end - time.monotonic())
            splits = {name: scored for name, scored in one.splits.items() if name in best.splits}
            rows[one.name] = ResultRow(
                str(search.data.path), search.data.dataset, [Trial(str(one.path), one.run, splits)]
            )
        pairs = [(row, rows[REFERENCE]) for row in rows.values()]
        results, pages = report_of(
            pairs, rows[best.name], warnings, {"model": str(model), "left_out": search.left_out}
        )
        for name, content in pages.items():
            files.write_whole(self.folder / name, content)
        self._write_marker()
        return results | {
            "metrics": best.run.training["metrics"],
            "metrics_by_target": best.run.training["metrics_by_target"],
            "run": str(best.path),
            "cache": str(search.data.path),
            "report": str(self.folder / documents.PAGE),
            "export": check,
            "skipped": [skip._asdict() for skip in search.data.dataset.skipped],
            "seconds": time.monotonic() - self.started,
        }
