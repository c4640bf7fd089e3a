"""The models that `fit` tries, from the quickest to the slowest, as changes to `probe`'s defaults."""

from mpcache.cache.layout import Layout
from mpcache.heads import HEADS
from mpcache.specs import Json
from mpcache.tasks import Task

PREFERRED_TUNINGS = ("lora", "psrp", "ssf")


def other_heads(layout: Layout, task: Task) -> list[Json]:
    """The heads that follow the linear probe and mp."""
    ridge = ["ridge"] if task.name in HEADS["ridge"].tasks else []
    on_last: list[Json] = [{"head": name} for name in ridge]
    on_one: list[Json] = [{"blocks": block} for block in reversed(layout.block_numbers)]
    every = [*layout.block_numbers, layout.depth]
    on_all: list[Json] = [{"head": name, "blocks": every} for name in ("mp", *ridge) if layout.blocks]
    return on_last + on_one + on_all


def tunings(layout: Layout, supported: list[str]) -> list[Json]:
    """Two tunings from the latest cached block, and then the first from each earlier block, and live."""
    names = [name for name in PREFERRED_TUNINGS if name in supported][:2] or ["bias"]
    latest, *earlier = [*reversed(layout.block_numbers), None]
    from_latest: list[Json] = [{"tune": name, "from_block": latest} for name in names]
    return from_latest + [{"tune": names[0], "from_block": block} for block in earlier]
