"""Passing each epoch's figures to the caller's `on_epoch`, which cannot travel in a config."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from mpcache.errors import MpcacheError
from mpcache.specs import Json

Listener = Callable[[Json], object]

_listener: ContextVar[Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(listener: Listener | None) -> Iterator[None]:
    """Send the block's epochs to this listener or, with None, to nobody."""
    if not (listener is None or callable(listener)):
        raise MpcacheError(f"on_epoch takes a function of one argument, not {listener!r}.")
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def labelled(**labels: object) -> Listener | None:
    """The current listener, if there is one, with these entries added to whatever it is given."""
    listener = _listener.get()
    return listener and (lambda figures: listener(labels | figures))
