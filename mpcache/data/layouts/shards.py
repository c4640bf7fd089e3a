"""Shards that hold both images and labels: Parquet files, and WebDataset's tar files."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.data.containers import container_faults, open_container
from mpcache.data.containers.parquet import Parquet
from mpcache.data.dataset import Dataset, joined
from mpcache.data.formats import has_image_suffix
from mpcache.data.listing import Listing, split_mentioned
from mpcache.data.tables.columns import Columns, MissingColumnError, Record, Table
from mpcache.data.tables.datasets import Reader, labelled_rows
from mpcache.data.tables.reading import ParquetTable, image_column, parsed
from mpcache.errors import MpcacheError, shortlist
from mpcache.runtime.progress import progress
from mpcache.specs import Json

LABEL_PARTS = ("cls", "label", "labels", "class", "cls.txt", "json")  # the endings of a sample's other files
NO_LABEL = "-1"


def read_shards(listing: Listing, config: SourceConfig) -> Dataset | None:
    """Read the listing's shards, or return None if it has none. Their names or folders give the splits."""
    root = listing.root
    readers = {}
    splits = {}
    for name in listing.containers:
        if reader := _shard_reader(root / name, name):
            readers[name] = reader
            splits[name] = next(filter(None, map(split_mentioned, reversed(name.split("/")))), "")
    if not readers:
        return None
    has_training = "train" in splits.values()
    parts = {}
    with progress("Reading labels", len(readers), "shards") as advance:
        for name in (name for name in readers if splits[name] or not has_training):
            try:
                with container_faults(root / name):
                    part = labelled_rows(root / name, root, config, readers[name])
                parts[name] = part.with_default_split(splits[name])
            except MissingColumnError:
                if splits[name] == "train" or not has_training:
                    raise
            advance(1)
    kind = "Parquet" if (root / next(iter(readers))).suffix.lower() == ".parquet" else "WebDataset"
    names = [name or root.name for name in parts]
    dataset = joined(list(parts.values()), f"{kind} shards: {shortlist(names, 3)}")
    dataset.warnings += _shard_warnings({name: splits[name] for name in parts})
    return dataset


def _shard_warnings(splits: dict[str, str]) -> list[str]:
    warnings = []
    for split in dict.fromkeys(splits.values()):
        names = [name for name in splits if splits[name] == split]
        folders = sorted({posixpath.dirname(name) or "." for name in names})
        total = re.search(r"-of-(\d+)", names[0])
        if len(folders) > 1:
            warnings.append(
                f"Shards from {shortlist(folders)} are joined. If they hold the same images, give just one."
            )
        elif total and len(names) < int(total[1]):
            warnings.append(f"Only {len(names)} of the {int(total[1])} shards like {names[0]} are there.")
    return warnings


def _shard_reader(path: Path, name: str) -> Reader | None:
    prefix = f"{name}/" if name else ""
    container = open_container(path)
    if isinstance(container, Parquet):
        return ParquetTable(path, prefix).records if container.image_columns else None
    samples = _samples(path, list(container.members)) if path.suffix.lower() == ".tar" else []
    with_images = [parts for parts in samples if any(has_image_suffix(f".{ending}") for ending in parts)]
    is_labelled = any(ending in parts for parts in with_images for ending in LABEL_PARTS)
    return partial(_sample_records, path, prefix, with_images) if is_labelled else None


def _samples(path: Path, members: list[str]) -> list[dict[str, str]]:
    """Group the members by sample. A member is named by its sample, a dot, and its ending.

    The sample's name ends at the first dot, unless an image and another file share a longer one.
    """
    of_images = {posixpath.splitext(member)[0] for member in members if has_image_suffix(member)}
    others = [member.replace(".cls.txt", ".cls") for member in members if not has_image_suffix(member)]
    of_others = {posixpath.splitext(member)[0] for member in others}
    shared = of_images & of_others
    samples: dict[str, dict[str, str]] = defaultdict(dict)
    for member in members:
        folder = len(member) - len(posixpath.basename(member))
        dots = [dot.start() for dot in re.finditer(r"\.", member) if dot.start() >= folder] or [len(member)]
        end = max((dot for dot in dots if member[:dot] in shared), default=dots[0])
        if end == folder:  # a hidden file
            continue
        first = samples[member[:end]].setdefault(member[end + 1 :].lower(), member)
        if first != member:
            raise MpcacheError(f"{path} has both {first} and {member} in one sample. Rename or remove one.")
    return list(samples.values())


def _sample_records(
    path: Path, prefix: str, samples: list[dict[str, str]], columns: Columns
) -> Iterator[Record]:
    container = open_container(path)
    entries = []
    asked = (columns.label or "").split(",")
    for parts in samples:
        images = {end: prefix + member for end, member in parts.items() if has_image_suffix(f".{end}")}
        endings = [ending for ending in (*LABEL_PARTS, *asked) if ending in parts]
        texts = {ending: container.read(parts[ending]).decode("utf-8-sig") for ending in endings}
        stored = parsed(texts.pop("json", "{}"), path / parts.get("json", ""))
        entry: Json = stored if isinstance(stored, dict) else {"label": stored}
        entry |= {"label" if ending in LABEL_PARTS else ending: text for ending, text in texts.items()}
        entry |= {ending: texts[ending] for ending in asked if ending in texts}
        if str(entry.get("label")).strip() == NO_LABEL:
            entry["label"] = None
        chosen = columns.path if columns.path in images else image_column(path, list(images))
        entries.append(entry | {"path": images[chosen]})
    return Table.of(path, entries).records(replace(columns, path="path"))
