"""A cache or a run → how well its summaries find images of their own class."""

from pathlib import Path

from mpcache.config.inputs import SourceConfig
from mpcache.config.jobs import ExecutionConfig
from mpcache.config.setting import given_values
from mpcache.errors import MpcacheError, require_seed
from mpcache.papers.benchmarks import open_source
from mpcache.papers.recall import RECALL_PAGE, measure_recall
from mpcache.runtime import files
from mpcache.runtime.files import StrPath
from mpcache.runtime.isolation import isolated
from mpcache.runtime.outputs import claim
from mpcache.specs import Json


@isolated
def recall(
    source: StrPath,
    output: StrPath | None = None,
    *,
    run: StrPath | None = None,
    split: str | None = None,
    seed: int = 0,
    root: StrPath | None = None,
    path_column: str | None = None,
    label_column: str | None = None,
    split_column: str | None = None,
    label_separator: str | None = None,
    label_case: str | None = None,
    class_depth: int | str | None = None,
    device: str = "auto",
    strict: bool = False,
    force: bool = False,
) -> Json:
    """Recall@K within the test split, of a cache's summaries or those of a `run`'s backbone.

    The map into the Poincaré ball is trained on the training split.
    """
    given = given_values(locals())
    require_seed(seed)
    path = Path(output) if output else files.named_after(Path(source), "-recall.html")
    if path.suffix.lower() != ".html" or path.is_dir():
        raise MpcacheError(f"The report is one .html file, and cannot be {path}.")
    config = SourceConfig.build(given)
    with claim(path, RECALL_PAGE, force) as page:
        return measure_recall(
            open_source(source, given), config, run, split, seed, ExecutionConfig.build(given), page
        )
