"""Keeping the calling program's settings out of mpcache's work, and mpcache's out of that program."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

from mpcache.runtime.paths import is_cache_address, refuse_address

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def isolated(job: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Run a public function under NumPy's and PyTorch's default settings. Only a cache may be remote."""

    @wraps(job)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        for value in (*arguments, *keywords.values()):
            for part in value if isinstance(value, list | tuple) else [value]:
                if not is_cache_address(part):
                    refuse_address(part)
        with ExitStack() as stack:
            stack.callback(random.setstate, random.getstate())  # the ONNX exporter's imports draw from it
            if "torch" in sys.modules:
                from mpcache.runtime.torch_state import random_state_kept

                stack.enter_context(random_state_kept())
            stack.enter_context(default_settings())
            return job(*arguments, **keywords)

    return run


@contextmanager
def default_settings() -> Iterator[None]:
    """This leaves the random generators alone: rewinding them would repeat the draws of other threads."""
    with np.errstate(divide="warn", over="warn", under="ignore", invalid="warn"), ExitStack() as stack:
        if "torch" in sys.modules:  # otherwise the caller has no such settings, and may never need torch
            from mpcache.runtime.torch_state import torch_defaults

            stack.enter_context(torch_defaults())
        yield
