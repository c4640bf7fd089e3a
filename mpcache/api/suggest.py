"""Cache → the images to label next, as a table and as a page on which to label them."""

import base64
import hashlib
import json
import shlex
import time
from dataclasses import replace
from importlib import resources
from pathlib import Path

import torch

from mpcache.analysis.picking import Pick, growth, pick_images
from mpcache.cache.reader import Cache
from mpcache.data.containers import exists
from mpcache.data.dataset import Dataset, Item
from mpcache.errors import MpcacheError, require_between, require_seed
from mpcache.extraction.pools import AT_RANDOM, FOR_COVERAGE, PICKED
from mpcache.report.cells import growth_cells, inert_label, inert_path, table_to_edit
from mpcache.report.templates import TEMPLATES, thumbnail
from mpcache.runs.run import PAGE
from mpcache.runtime.files import StrPath, named_after, require_cache_path
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import FolderKind, claim
from mpcache.runtime.paths import as_path
from mpcache.runtime.progress import progress, warn
from mpcache.specs import Json, Preprocessing

MOST_IMAGES = 5000
PICTURE_SIDE = 320
TABLE = "labels.csv"
SUGGESTIONS = FolderKind("a folder of suggestions")


@isolated
def suggest(
    cache: StrPath,
    output: StrPath | None = None,
    *,
    n: int = 100,
    root: StrPath | None = None,
    seed: int = 0,
    force: bool = False,
) -> Json:
    """Pick `n` of a cache's unlabelled images that are worth labelling, the best first.

    The `output` folder gets a page on which to label them, and a table to fill in and give to `extract`.
    """
    started = time.perf_counter()
    require_between(1, MOST_IMAGES, n=n)
    require_seed(seed)
    require_cache_path(as_path(cache))
    opened = Cache(as_path(cache))
    dataset = opened.catalog.dataset.located(Path(root) if root else None)
    if not dataset.task.has_one_label:
        raise MpcacheError(
            f"suggest is for one class an image, and {opened.path} has {dataset.task} targets."
        )
    folder = Path(output or named_after(opened.path, f"-suggest-{len(dataset.labelled)}"))

    def summaries_of(items: list[Item]) -> torch.Tensor:
        return torch.from_numpy(opened.summaries(items))

    with claim(folder, SUGGESTIONS, force) as claimed:
        picks = pick_images(dataset, summaries_of, n, seed)
        if not picks:
            raise MpcacheError(
                f"Every image of {opened.path} has a label, or is for testing. Put new ones into a folder "
                "named unlabelled beside the classes, or list them with an empty label, and extract again."
            )
        warnings = []
        if retakes := sum(pick.is_retake for pick in picks):
            warnings.append(f"No new subject is left, so the last {retakes:,} images seem to be retakes.")
        if missing := sum(not (dataset.memory or exists(dataset.root / pick.item.path)) for pick in picks):
            warnings.append(
                f"{missing:,} of the images are not in {dataset.root}. Give their folder with --root."
            )
        warn(warnings)
        command = [
            "extract",
            str(folder / TABLE),
            "-o",
            str(opened.path),
            *(["--root", str(root)] if root else []),
        ]
        result = {
            "cache": str(opened.path),
            "report": str(folder / PAGE),
            "table": str(folder / TABLE),
            "command": None if dataset.memory else command,
            "labelled": len(dataset.labelled),
            "unlabelled": len(dataset.unlabelled),
            "images": [{"path": p.item.path, "suggested": p.suggested, "random": p.is_random} for p in picks],
            "growth": growth(dataset, summaries_of),
            "warnings": warnings,
        }
        page = _page(result, picks, dataset, opened.layout.backbone.preprocessing)
        claimed.write({TABLE: table_to_edit(list(map(_row, picks))), PAGE: page})
    return result | {"seconds": time.perf_counter() - started}


def _row(pick: Pick) -> dict[str, str]:
    return {
        "path": inert_path(pick.item.path),
        "label": "",
        "suggested": inert_label(pick.suggested or ""),
        PICKED: AT_RANDOM if pick.is_random else FOR_COVERAGE,
    }


def _page(result: Json, picks: list[Pick], dataset: Dataset, preprocessing: Preprocessing) -> bytes:
    """A person sees the whole frame, whatever the backbone saw."""
    framing = replace(preprocessing, resize_mode="longest", resize=PICTURE_SIDE, crop=PICTURE_SIDE)
    sections: dict[str | None, list[Json]] = {name: [] for name in (*dataset.classes, None)}
    with progress("Drawing the page", len(picks)) as advance:
        for row, pick in enumerate(picks):
            picture = thumbnail(dataset, pick.item, framing, PICTURE_SIDE)
            sections[pick.suggested].append({"row": row, "path": pick.item.path, "picture": picture})
            advance(1)
    script = (resources.files("mpcache.report") / "suggest.js").read_text("utf-8")
    images = json.dumps([pick.item.content.hex() for pick in picks]).encode()
    html = TEMPLATES.get_template("suggest.html").render(
        **result,
        sections={name: cards for name, cards in sections.items() if cards},
        growth_lines=growth_cells(result["growth"]),
        command_line=result["command"] and shlex.join(["mpcache", *result["command"]]),
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data={
            "key": f"mpcache {hashlib.sha256(images).hexdigest()}",
            "classes": dataset.classes,
            "suggested": [pick.suggested for pick in picks],
            "rows": list(map(_row, picks)),
        },
    )
    return html.encode()
