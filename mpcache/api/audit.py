"""Cache → its suspect labels and near-duplicates."""

import time
from pathlib import Path

from mpcache.analysis.auditing import audit_cache
from mpcache.runtime.devices import computing_in, resolve_device
from mpcache.runtime.files import StrPath, named_after
from mpcache.runtime.isolation import isolated
from mpcache.runtime.paths import as_path
from mpcache.specs import Json


@isolated
def audit(
    cache: StrPath,
    output: StrPath | None = None,
    *,
    root: StrPath | None = None,
    device: str = "auto",
    force: bool = False,
) -> Json:
    """Find likely wrong labels and near-duplicates in every split. The most suspect come first.

    The `output` folder gets a page of thumbnails, and a table of all labels to edit and give to `extract`.
    """
    started = time.perf_counter()
    processor = resolve_device(device)
    folder = Path(output or named_after(Path(cache), "-audit"))
    with computing_in("fp32", processor):
        results = audit_cache(as_path(cache), folder, Path(root) if root else None, processor, force)
    return results | {"seconds": time.perf_counter() - started}
