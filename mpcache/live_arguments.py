"""The arguments of a public function that are objects, and so cannot go into a config."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from mpcache.data.in_memory import mounted
from mpcache.listening import listening

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def with_live_arguments(job: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Let `source` be a dataset in memory, and put `on_epoch` to work. The job sees only plain values."""

    @wraps(job)
    def run(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        given = inspect.signature(job).bind(*arguments, **keywords)
        with mounted(given.arguments["source"]) as path, listening(given.arguments.pop("on_epoch", None)):
            given.arguments["source"] = path
            return job(*given.args, **given.kwargs)

    return run
