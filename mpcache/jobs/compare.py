"""Caches → a run for each head on each, and a report that says which to ship."""

import time
from collections.abc import Sequence
from pathlib import Path

from mpcache import files
from mpcache.errors import MpcacheError, require_between, require_choice, require_seed
from mpcache.files import StrPath
from mpcache.heads import HEADS
from mpcache.isolation import isolated
from mpcache.jobs.arguments import Arguments
from mpcache.jobs.comparable import comparable_caches
from mpcache.jobs.contest import Contest
from mpcache.jobs.setup import MAX_SEEDS, Setup
from mpcache.overwriting import foreign_files, json_record, refuse_to_delete, require_replaceable
from mpcache.progress import warn
from mpcache.ranks import Ranks, is_launched
from mpcache.report import documents
from mpcache.report.standings import Contender, best_of
from mpcache.specs import RUN_RECORD, Json
from mpcache.training.runs import RUN_FILES

DEFAULT_HEADS = ("linear", "knn", "mp", "attentive", "ridge")


@isolated
def compare(
    caches: StrPath | Sequence[StrPath],
    output: StrPath | None = None,
    *,
    heads: str | Sequence[str] | None = None,
    seeds: int = 1,
    seed: int | None = None,
    epochs: int | None = None,
    lr: float | Sequence[float] | None = None,
    batch_size: int | None = None,
    train_tokens: int | None = None,
    balance: bool | None = None,
    samples: bool | None = None,
    device: str = "auto",
    precision: str = "auto",
    max_memory: float | None = None,
    force: bool = False,
) -> Json:
    """Fit several heads on one or several caches of the same images, and choose the best on validation.

    `heads` is a list of names, or "all". The seeds are `seed` and those that follow it.
    """
    arguments, started = Arguments(locals()), time.perf_counter()
    if is_launched():
        raise MpcacheError("compare runs in one process. Start it without torchrun.")
    names, are_named = _head_names(heads)
    require_between(1, MAX_SEEDS, seeds=seeds)
    setup = Setup.of(arguments, Ranks())
    require_seed(setup.seed + seeds - 1)
    given = arguments.get("caches")
    materials = comparable_caches([Path(cache) for cache in ([given] if isinstance(given, str) else given)])
    path = Path(output) if output else files.named_after(materials[0].path, "-compare")
    contests = [
        Contest(setup.narrowed(material), names, are_named, setup, seeds, path, prefix)
        for material, prefix in zip(materials, _prefixes([m.path for m in materials]), strict=True)
    ]
    warnings = list(
        dict.fromkeys(warning for material in materials for warning in material.report_warnings())
    )
    warn(warnings)

    with files.sole_writer(path):
        _require_room(path, force)
        with files.scratch_beside(path) as scratch:
            scratch.mkdir()
            entrants: list[tuple[Contender, Contender]] = []
            while contests:  # each cache's tokens leave memory before the next one's come
                entrants += contests.pop(0).hold(scratch)
            contenders = [contender for contender, _ in entrants]
            best = best_of(contenders)
            rows = [contender.row(linear, best) for contender, linear in entrants]
            results = documents.results_of(rows, rows[contenders.index(best)], best, warnings)
            for name, content in documents.documents(results, contenders, best).items():
                (scratch / name).write_bytes(content)
            _require_room(path, force)  # files may have come meanwhile
            files.publish(scratch, path)
    return {"report": str(path / documents.PAGE), **results, "seconds": time.perf_counter() - started}


def _head_names(heads: str | Sequence[str] | None) -> tuple[list[str], bool]:
    """The names, and whether the user gave them one by one."""
    if heads is None:
        return list(DEFAULT_HEADS), False
    names = [name.strip() for name in (heads.split(",") if isinstance(heads, str) else heads)] or [""]
    for name in names:
        if name == "mp+":
            raise MpcacheError("mp+ trains live, and compare uses caches. Run `mpcache probe --head mp+`.")
        require_choice("head", name, [*HEADS, "all"])
    return (list(HEADS), False) if "all" in names else (list(dict.fromkeys(names)), True)


def _prefixes(caches: list[Path]) -> list[str]:
    """Of the names of each cache's runs."""
    stems = [files.named_after(cache, "").name for cache in caches]
    if len({stem.casefold() for stem in stems}) < len(stems):
        stems = [f"{number}-{stem}" for number, stem in enumerate(stems, 1)]
    return [f"{stem}-" for stem in stems] if len(stems) > 1 else [""]


def _require_room(path: Path, force: bool) -> None:
    """--force replaces a comparison, and nothing that someone has put into it."""
    require_replaceable(path, force, "a comparison", lambda folder: bool(_runs_in(folder)))
    ours = {*documents.NAMES, *(f"{run}/{name}" for run in _runs_in(path) for name in RUN_FILES)}
    refuse_to_delete(path, foreign_files(path, ours.__contains__))


def _runs_in(comparison: Path) -> set[str]:
    record = json_record(comparison / documents.RESULTS_JSON, ("task", "split", "results", "best"))
    if record is None or (comparison / RUN_RECORD).exists():  # a run has results too
        return set()
    documents.require_known_format(comparison / documents.RESULTS_JSON, record)
    try:
        return {Path(trial["run"]).name for row in record["results"] for trial in row["seeds"]}
    except (KeyError, TypeError):
        return set()
