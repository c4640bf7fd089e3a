"""A release's functions, arguments and flags stay. New ones are added to public_surface.json by hand."""

import inspect
import json
from pathlib import Path

import mpcache
from mpcache.cli.main import main
from mpcache.recipes import BUILT_IN


def surface():
    functions = {name: job for name in mpcache.__all__ if inspect.isfunction(job := getattr(mpcache, name))}
    return {
        "names": " ".join(mpcache.__all__),
        "recipes": " ".join(sorted(BUILT_IN)),
        "functions": {name: arguments_of(job) for name, job in functions.items()},
        "commands": {
            name: " ".join(sorted(flag for p in command.params for flag in p.opts + p.secondary_opts))
            for name, command in main.commands.items()
        },
    }


def arguments_of(job):
    signature = inspect.signature(job)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def test_the_public_surface_is_the_recorded_one():
    assert surface() == json.loads(Path(__file__).with_name("public_surface.json").read_text())
