"""The Study: it trains candidates, skips those that are finished, keeps a time limit, and chooses.

`fit`, `compare` and a series only list their candidates. A single `probe` is a study of one.
"""

import math
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from zipfile import BadZipFile

from mpcache.config.training import LIVE
from mpcache.data.dataset import Item
from mpcache.errors import MpcacheError, is_out_of_memory
from mpcache.heads.blend import BLEND
from mpcache.metrics.scores import Scored
from mpcache.model.torch_model import TorchModel
from mpcache.report.documents import report_on
from mpcache.report.rows import ResultRow
from mpcache.runs.run import RUN, Run
from mpcache.runtime import files
from mpcache.runtime.devices import Hardware
from mpcache.runtime.display import TITLES, metric_text
from mpcache.runtime.outputs import Output
from mpcache.runtime.progress import OutOfTimeError, log, require_time, silenced, time_limit, warn
from mpcache.specs import RUN_RECORD, Json
from mpcache.study import choosing, folds
from mpcache.study.blending import Recipe, assemble, choose_blend
from mpcache.study.candidates import Candidate, Inputs, hash_values
from mpcache.study.folder import StudyFolder
from mpcache.study.folds import Member
from mpcache.study.serving_cost import ServingCosts
from mpcache.training.checkpointer import Checkpointer
from mpcache.training.data import TrainingData
from mpcache.training.fitting import Listener
from mpcache.training.trainer import Trainer

PLANNED_FRACTION = 0.9  # of the time that is left, since a tuning that overruns is lost
FEWEST_STEPS = 60  # a shorter tuning is not worth its time
WORTH_ANOTHER_TRY = 1.5  # times the epochs of a shortened tuning that has finished
REFIT_MARGIN = 1.2  # over the time that the search took for as many images
TIMED_IMAGES = 16
NO_TIME = "It did not fit in the time limit."


class Study:
    """If it `compares`, its runs get their serving costs. If not, each chooses its block and gets a report.

    With `seconds_left`, the test split is scored only after the choice, by `score_test`.
    """

    def __init__(
        self,
        hardware: Hardware,
        folder: StudyFolder | None = None,
        *,
        compares: bool = False,
        default: str = "",
        seconds_left: Callable[[], float] | None = None,
        listener: Listener | None = None,
    ) -> None:
        if not (listener is None or callable(listener)):
            raise MpcacheError(f"on_epoch takes a function of one argument, not {listener!r}.")
        self.hardware = hardware
        self.inputs = Inputs(hardware)
        self.rows: dict[str, ResultRow] = {}
        self.left_out: list[Json] = []
        self._folder = folder
        self._compares = compares
        self._default = default  # the name of the row that leads unless another is clearly ahead
        self._seconds_left = seconds_left
        self._listener = listener
        self._costs = ServingCosts(hardware.device)
        self._candidates: dict[ResultRow, Candidate] = {}
        self._prepared: dict[str, Trainer] = {}
        self._test_seconds: dict[ResultRow, float] = {}

    def check(self, candidate: Candidate) -> None:
        """Refuse a candidate that cannot be trained or saved, before any other has taken time."""
        if not self._finished(candidate):
            output = self._output(candidate)
            output.check()
            self._prepared[candidate.name] = self._trainer(candidate, output.path)

    def add(self, candidate: Candidate) -> Run | None:
        """Return the candidate's finished run, or train it. Return None if it is left out."""
        if self._compares and not candidate.row and candidate.name in self.rows:
            return self.rows[candidate.name].run
        run = self._keep(candidate)
        if run is None:
            with self._attempt(candidate.name, candidate.time_fraction):
                candidate = self._fitted_to_time(candidate)
                log.info("Starting %s.", candidate.name)
                run = self.train(candidate, self._output(candidate), self.inputs.hash(candidate))
                self._enter(candidate, run)
        return run

    def train(self, candidate: Candidate, output: Output, inputs_hash: str | None = None) -> Run:
        started = time.perf_counter()
        config = candidate.config
        ranks = self.hardware.ranks
        ranks.on_first(output.check)
        trainer = self._prepared.pop(candidate.name, None) or self._trainer(candidate, output.path)
        if candidate.searched:
            trainer.continue_from(candidate.searched)
        data = trainer.data
        known_warnings = data.warnings(bool(config.train.balance))
        if not self._compares:
            warn(known_warnings)
        run = trainer.train(with_test=self._seconds_left is None, with_baseline=not self._compares)

        row = ResultRow(str(data.path), data.dataset, [run])
        if not self._compares and folds.would_mislead_without_folds(run, config.train, data):
            row = folds.estimate_on_folds(row, trainer)
            run = row.run
        record = run.record
        new_warnings = record.warnings[len(known_warnings) :]
        warn(new_warnings)
        record.warnings = config.notices + record.warnings
        record.settings = candidate.recorded_settings(record.settings, data, self.hardware)
        record.inputs_hash = inputs_hash
        record.seconds["total"] = time.perf_counter() - started
        if self._compares:
            self._costs.measure(run)
        run.path = output.path
        run.skipped = data.dataset.skipped

        def report() -> dict[str, bytes]:
            return report_on([row], row, data.report_warnings(record.is_balanced) + new_warnings)[1]

        ranks.on_first(lambda: self._save(run, output, {} if self._compares else report()))
        if trainer.checkpointer:
            trainer.checkpointer.remove()
        return run

    @property
    def least_ms(self) -> float:
        return min(row.run.record.latency_ms or 0 for row in self._rivals())

    def best(self, most_ms: float = math.inf) -> ResultRow:
        """The best of the rows that are quick enough or, if none is, the quickest."""
        most_ms = max(most_ms, self.least_ms)
        rows = [row for row in self._rivals() if (row.run.record.latency_ms or 0) <= most_ms]
        default = self.rows.get(self._default)
        return choosing.choose(rows, rows[0].dataset.classes, default if default in rows else None)

    def recipe(self, most_ms: float = math.inf) -> Recipe:
        """The best row, with the others that are worth blending in."""
        leader = self.best(most_ms)
        data = self.inputs.cached(self._candidates[leader].source)
        assert data.cache
        layout = data.cache.layout
        rows = self._rivals()
        # A blend reads the tokens of all its blocks or of none, and here the last has none.
        if layout.summary_only:
            rows = [row for row in rows if _reads_middle_block(row.run) == _reads_middle_block(leader.run)]
        return choose_blend(leader, rows, layout.depth or 1, most_ms)

    def refit_seconds(self, row: ResultRow) -> float:
        sizes = row.dataset.split_sizes
        is_done = (self._output(self._refit_of(row)).path / RUN_RECORD).exists()
        return (
            0
            if is_done
            else REFIT_MARGIN * row.run.record.training_seconds * (1 + sizes["val"] / sizes["train"])
        )

    def finish(self, recipe: Recipe, refits: bool) -> ResultRow:
        """Refit the members as far as time allows, the quickest first, and return the row of their blend."""
        members = {row: row for row in recipe}
        for row in sorted(recipe, key=self.refit_seconds) if refits else ():
            refit = self._refit_of(row)
            testing = max(map(self._seconds_to_test, recipe))
            if self.refit_seconds(row) > max(0, self.seconds_to_train(testing)):
                self.left_out.append({"name": refit.name, "reason": NO_TIME})
            elif self.add(refit):
                members[row] = self.rows[refit.name]
        leader, *others = members.values()
        if not others:
            return leader
        runs = [row.run for row in members.values()]
        shares = list(recipe.values())
        candidate = self._candidates[leader]
        run = assemble(runs, shares, self.inputs.cached(candidate.source))
        run.record.inputs_hash = hash_values([member.record.inputs_hash for member in runs], shares)
        # A shipped blend must never be written over by another.
        name = f"{BLEND}-{run.record.inputs_hash[:6]}"
        candidate = replace(candidate, name=name, searched=run)
        if finished := self._finished(candidate):
            run = finished
        else:
            output = self._output(candidate)
            run.path = output.path
            run.assess(leader.dataset)
            self._costs.measure(run)
            self._save(run, output, {})
        self.rows.pop(name, None)
        self._enter(candidate, run)
        return self.rows[name]

    def seconds_to_estimate(self, recipe: Recipe) -> float | None:
        """How long `estimate` would take, or None if it does not apply."""
        dataset = next(iter(recipe)).dataset
        is_live = any(row.run.record.mode == LIVE for row in recipe)
        if is_live or dataset.split("test") or not folds.folds_can_estimate(dataset):
            return None
        return _seconds_for_folds(recipe)

    def estimate(self, recipe: Recipe, shipped: ResultRow) -> ResultRow | None:
        """The results of holding out every image in turn, if nothing else tells how good the model is."""
        if self.seconds_to_estimate(recipe) is None:
            return None
        if shipped.run.on_folds is None:
            with self._attempt("Cross-validation", 1):
                self._add_folds(shipped, recipe)
        return folds.held_out_in_turn(shipped, shipped.run.on_folds) if shipped.run.on_folds else None

    def _add_folds(self, row: ResultRow, recipe: Recipe) -> None:
        members = []
        for part, share in recipe.items():
            candidate = self._candidates[part]
            load = partial(self.inputs.load, candidate)
            members.append(Member(candidate.config.train, load, part.run, share))
        data = self.inputs.cached(self._candidates[row].source)
        row.run.on_folds = folds.cross_validate(members, data, self.hardware)
        row.run.save(Output(row.run.path, RUN, force=True))

    def _rivals(self) -> list[ResultRow]:
        """The rows that were trained on the training split alone."""
        return [row for row in self.rows.values() if not self._candidates[row].searched]

    def _refit_of(self, row: ResultRow) -> Candidate:
        candidate = self._candidates[row]
        config = candidate.config.with_settings(refit=True)
        return Candidate(
            f"{candidate.name}-refit", candidate.source, config, time_fraction=1, searched=row.run
        )

    def cross_validate(self, time_fraction: float) -> None:
        """If the validation split leaves doubt between the default and another head, try both on folds."""
        default = self.rows.get(self._default)
        doubtful = choosing.in_doubt(list(self.rows.values()), default) if default else []
        if not doubtful or _seconds_for_folds(doubtful) > time_fraction * self.seconds_to_train():
            return
        with self._attempt("Cross-validation", 2 * time_fraction):
            for row in doubtful:
                log.info("Validation leaves doubt, so %s is cross-validated too.", row.run.path.name)
                self._add_folds(row, {row: 1})

    def score_test(self, row: ResultRow, seconds: float) -> bool:
        """Add the test split's metrics to a run, and say whether there was time."""
        run = row.run
        items = row.dataset.split("test")
        if "test" in run.splits or not items:
            return True
        try:
            with time_limit(seconds):
                require_time()
                scored = self._score(TorchModel(run, str(self.hardware.device)), row, items)
        except OutOfTimeError:
            return False
        run.set_outcomes(run.splits | scored, row.dataset)
        run.assess(row.dataset)
        run.save(Output(run.path, RUN, force=True))
        return True

    def _output(self, candidate: Candidate) -> Output:
        assert self._folder
        return self._folder.output(candidate.name)

    def _finished(self, candidate: Candidate) -> Run | None:
        """Load the candidate's run, if it is intact and from the same settings and files."""
        assert self._folder
        output = self._output(candidate)
        if not (self._folder.keeps_runs and (output.path / RUN_RECORD).exists()):
            return None
        try:
            run = Run.load(output.path)
            blend = candidate.searched if run.head == BLEND else None
            if run.record.inputs_hash == (blend.record.inputs_hash if blend else self.inputs.hash(candidate)):
                if self._compares:
                    run.load_outcomes(self.inputs.cached(candidate.source).dataset)
                return run
        except (BadZipFile, EOFError, FileNotFoundError, KeyError, MpcacheError, ValueError):
            pass  # a damaged run is trained again
        if not output.force:
            raise MpcacheError(
                f"{output.path} was made with other settings or files. "
                "Remove it, choose another output with -o, or replace it with --force."
            )
        return None

    def _keep(self, candidate: Candidate) -> Run | None:
        """Enter the candidate's finished run, and any shortened ones. Return the first, if there is one."""
        self.inputs.hash(candidate)  # all ranks take part in this
        if candidate.may_shorten:
            for epochs in self._shortened_epochs(candidate):
                self._keep(_shortened(candidate, epochs))
        run = self.hardware.ranks.on_first(lambda: self._finished(candidate))
        if run:
            log.info("Keeping %s.", run.path)
            self._enter(candidate, run)
        return run

    def _shortened_epochs(self, candidate: Candidate) -> set[int]:
        prefix = f"{candidate.name}-"
        paths = self._output(candidate).path.parent.glob(f"{prefix}[0-9]*epochs*/{RUN_RECORD}")
        numbers = (path.parent.name.removeprefix(prefix).partition("epochs")[0] for path in paths)
        return {int(number) for number in numbers if number.isdecimal()}

    def _enter(self, candidate: Candidate, run: Run) -> None:
        if not self._compares:
            return
        name = candidate.row or candidate.name
        if name not in self.rows:
            dataset = self.inputs.cached(candidate.source).dataset.located(candidate.config.reading.root)
            self.rows[name] = ResultRow(str(candidate.source), dataset, [])
            self._candidates[self.rows[name]] = candidate
        self.rows[name].runs.append(run)
        if candidate.searched and run.head != BLEND:  # its validation figure is that of the search
            return
        metric = run.task.headline
        value = metric_text(metric, run.record.metrics["val"][metric])
        log.info("%s has a validation %s of %s.", candidate.name, TITLES[metric], value)

    def _trainer(self, candidate: Candidate, path: Path) -> Trainer:
        require_time()
        config = candidate.config.train
        data = self.inputs.load(candidate)
        has_choice = data.cache and data.cache.layout.blocks and data.dataset.split("val")
        if has_choice and not (config.blocks or config.runs_backbone or self._compares):
            return self._choose_block(candidate, data)
        force = self._output(candidate).force if self._folder else candidate.config.execution.force
        checkpointer = Checkpointer(path, self.hardware.ranks, force) if config.runs_backbone else None
        return Trainer(config, data, self.hardware, checkpointer, self._listener)

    def _choose_block(self, candidate: Candidate, data: TrainingData) -> Trainer:
        """Try the head on each cached block. Return the best one's trainer, which has made its search."""
        assert data.cache
        layout = data.cache.layout
        trainers = {}
        refusals = {}
        for block in filter(None, (layout.depth, *reversed(layout.block_numbers))):  # a tie goes to the last
            config = replace(candidate.config.train, blocks=(block,))
            try:
                trainers[block] = Trainer(config, data, self.hardware, listener=self._listener)
            except MpcacheError as error:  # such as a cache that has no tokens of the last block
                refusals[block] = error
        if not trainers:
            raise next(iter(refusals.values()))
        for block, refusal in refusals.items():
            log.warning("Block %d is left out. %s", block, refusal)
        blocks = {}
        for block, trainer in trainers.items():
            log.info("Trying block %d.", block)
            blocks[ResultRow(str(data.path), data.dataset, [trainer.trial()])] = block
        best = blocks[choosing.choose(list(blocks))]
        errors = [f"{row.errors('val').mean():.3g} for block {block}" for row, block in blocks.items()]
        log.info("Chose block %d. The validation error is %s.", best, ", ".join(errors))
        trainers[best].note_choice({"blocks": [best]}, sum(row.run.record.training_seconds for row in blocks))
        return trainers[best]

    def _save(self, run: Run, output: Output, report: dict[str, bytes]) -> None:
        if not self._folder:
            run.save(output, report)
            return
        with files.sole_writer(output.path):  # this also restores a run that a kill left half replaced
            run.save(output, report)
        self._folder.receipt.write(self._folder.path)  # from here on, a command with --force can resume

    @contextmanager
    def _attempt(self, name: str, time_fraction: float | None) -> Iterator[None]:
        """Give the block a fraction of the time. If it fails or overruns, note that and go on."""
        if time_fraction is None:
            yield
            return
        try:
            with time_limit(time_fraction * self.seconds_to_train()):
                yield
        except (MpcacheError, OutOfTimeError) as error:
            reason = str(error) or NO_TIME
            self.left_out.append({"name": name, "reason": reason})
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            self.left_out.append({"name": name, "reason": f"It ran out of memory on {self.hardware.device}."})

    def seconds_to_train(self, next_test: float = 0.0) -> float:
        """The time left, less that for testing the leader or the next candidate."""
        if self._seconds_left is None:
            return math.inf
        testing = max(next_test, self._seconds_to_test(self.best()) if self.rows else 0.0)
        return self._seconds_left() - testing

    def _seconds_to_test(self, row: ResultRow) -> float:
        """How long `score_test` will take, judging by a few validation images."""
        count = len(row.dataset.split("test"))
        if "test" in row.run.splits or not count:
            return 0.0
        if row not in self._test_seconds:
            model = TorchModel(row.run, str(self.hardware.device))
            items = row.dataset.split("val")[:TIMED_IMAGES]
            self._score(model, row, items[:1])  # this loads the backbone
            started = time.perf_counter()
            self._score(model, row, items)
            self._test_seconds[row] = (time.perf_counter() - started) / len(items) * count
        return self._test_seconds[row]

    def _score(self, model: TorchModel, row: ResultRow, items: list[Item]) -> dict[str, Scored]:
        cache = self.inputs.cached(self._candidates[row].source).cache
        dataset = replace(row.dataset, items=items, skipped=[])
        with silenced():  # training has warned of these labels already
            return model.score(dataset, cache).splits

    def _fitted_to_time(self, candidate: Candidate) -> Candidate:
        """Return a tuning with the longest schedule that can be finished, counting epochs that were saved."""
        if self._seconds_left is None or not candidate.config.train.tune or candidate.searched:
            return candidate
        trainer = self._trainer(candidate, self._output(candidate).path)
        dataset = trainer.data.dataset
        usual = trainer.schedule.epochs
        per_epoch = trainer.expected_seconds(with_test=False) / usual
        scoring = len(dataset.split("test")) * trainer.cost.scoring
        affordable = math.floor(PLANNED_FRACTION * self.seconds_to_train(scoring) / per_epoch)
        for epochs in range(usual, max(0, min(affordable, usual - 1)), -1):
            version = candidate if epochs == usual else _shortened(candidate, epochs)
            saved = Checkpointer(self._output(version).path, self.hardware.ranks, force=True).saved_epochs()
            if epochs - saved <= affordable:
                self._prepared = {candidate.name: trainer} if version is candidate else {}
                return version
        steps = affordable * math.ceil(len(dataset.split("train")) / trainer.schedule.batch_size)
        tried = max(self._shortened_epochs(candidate), default=0)
        if candidate.may_shorten and steps >= FEWEST_STEPS and affordable >= WORTH_ANOTHER_TRY * tried:
            return _shortened(candidate, affordable)
        raise MpcacheError(
            f"It needs about {usual * per_epoch + scoring:,.0f} s, which the time limit does not leave."
        )


def _seconds_for_folds(rows: Iterable[ResultRow]) -> float:
    return folds.FOLDS * sum(row.run.record.training_seconds for row in rows)


def _reads_middle_block(run: Run) -> bool:
    return bool(run.blocks or run.from_block)


def _shortened(candidate: Candidate, epochs: int) -> Candidate:
    config = candidate.config.with_settings(epochs=epochs)
    return replace(candidate, name=f"{candidate.name}-{epochs}epochs", config=config, may_shorten=False)
