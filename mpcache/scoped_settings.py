"""Changing a global setting for the length of a `with` block."""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import wraps


def shared_between_threads(
    settings: Callable[[], AbstractContextManager[None]],
) -> Callable[[], AbstractContextManager[None]]:
    """Share process-wide settings: the first thread to enter sets them, the last to leave restores them."""
    lock, stack, users = threading.Lock(), ExitStack(), 0

    @wraps(settings)
    @contextmanager
    def shared() -> Iterator[None]:
        nonlocal users
        with lock:
            if users == 0:
                stack.enter_context(settings())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if users == 0:
                    stack.close()

    return shared


@contextmanager
def attributes_set(owner: object, **values: object) -> Iterator[None]:
    with ExitStack() as stack:
        for name, value in values.items():
            stack.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)
        yield
