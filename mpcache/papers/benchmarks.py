"""Telling what kind of source the user gave, which includes the papers' datasets and suites of tasks."""

import os
from contextlib import suppress
from dataclasses import replace
from typing import Any

from mpcache.config.inputs import SourceConfig
from mpcache.data.images.samples import IN_MEMORY, MemoryReader
from mpcache.data.sources import Source
from mpcache.data.text_sources import TextSource
from mpcache.errors import MpcacheError
from mpcache.papers import datasets, superglue
from mpcache.runs.run import Run
from mpcache.runtime.paths import as_path
from mpcache.specs import Json


def open_source(given: Any, options: Json, is_text: bool = False) -> Source:
    """Take a path or rows in memory. The job's `options`, or a table's first row, tell images from text."""
    is_path = isinstance(given, str | os.PathLike)
    path = as_path(given if is_path else IN_MEMORY)
    memory = None if is_path else MemoryReader.of(given)
    images = Source(path, memory, datasets.read_published)
    texts = TextSource(
        path, memory, column=options.get("text_column"), read_benchmark=superglue.read_superglue
    )
    if is_text or texts.column:
        return texts
    if options.get("path_column") or options.get("root") or images.is_cache:
        return images
    with suppress(MpcacheError, OSError):  # the reader of images will say what is wrong
        if superglue.is_superglue(path) or texts.has_only_texts():
            return texts
    return images


def open_images(given: Any, options: Json) -> Source:
    source = open_source(given, options)
    if source.is_text:
        raise MpcacheError(
            f"{source} holds text, which is not cached. Train on it live, with `mpcache probe`."
        )
    return source


def source_of_run(run: Run) -> tuple[Source, SourceConfig] | None:
    """What a run was trained on, and how to read it, if that still exists."""
    path = run.find("source")
    if path is None:
        return None
    settings = dict(run.record.settings)
    source = open_source(path, settings, is_text=bool(run.tokenizer))
    if source.is_cache:
        return source, SourceConfig()
    if "root" in settings:
        settings["root"] = run.find("root") or settings["root"]
    return source, SourceConfig.build(settings)


def benchmark_tasks(source: Source) -> list[Source]:
    """The tasks of VTAB-1k or SuperGLUE, if the source is a folder of them."""
    if source.is_cache or not source.path.is_dir():
        return []
    tasks_in = superglue.tasks_in if source.is_text else datasets.tasks_in
    return [replace(source, path=path) for path in tasks_in(source.path)]
