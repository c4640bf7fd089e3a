"""A cache or a run → how well its summaries find images of their own class."""

from pathlib import Path
from typing import Unpack

from mpcache.api.keywords import TableKeywords, spelled_out
from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import ExecutionConfig
from mpcache.config.setting import given_values
from mpcache.errors import MpcacheError, require_seed
from mpcache.papers.benchmarks import open_source
from mpcache.papers.recall import RECALL_PAGE, measure_recall
from mpcache.runtime.files import StrPath, named_after
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import claim
from mpcache.specs import Json


@isolated
@spelled_out
def recall(
    source: StrPath,
    output: StrPath | None = None,
    *,
    run: StrPath | None = None,
    split: str | None = None,
    seed: int = 0,
    device: str = "auto",
    strict: bool = False,
    force: bool = False,
    **settings: Unpack[TableKeywords],
) -> Json:
    """Recall@K within the test split, of a cache's summaries or those of a `run`'s backbone.

    The map into the Poincaré ball is trained on the training split.
    """
    given = given_values(locals() | settings)
    require_seed(seed)
    path = Path(output or named_after(Path(source), "-recall.html"))
    if path.suffix.lower() != ".html" or path.is_dir():
        raise MpcacheError(f"The report is one .html file, and cannot be {path}.")
    config = SourceConfig.build(given)
    with claim(path, RECALL_PAGE, force) as page:
        execution = ExecutionConfig.build(given)
        return measure_recall(open_source(source, given), config, run, split, seed, execution, page)
