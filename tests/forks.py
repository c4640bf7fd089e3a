"""Real processes that start at once: each is forked from a server that has imported PyTorch and timm."""

import multiprocessing
import os
import runpy
import sys
import tempfile
from pathlib import Path

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        "mpcache.api.extract",
        "mpcache.api.probe",
        "mpcache.training.live_data",
        "mpcache.report.charts",
        "zarr",
    ]
)


class Fork:
    """Like `subprocess.Popen` of Python with these arguments: a script, or `-m` and a module."""

    def __init__(self, *arguments, variables=None):
        self._outputs = tempfile.TemporaryDirectory()
        self._files = [Path(self._outputs.name, name) for name in ("stdout", "stderr")]
        work = (list(map(str, arguments)), os.environ | (variables or {}), os.getcwd(), self._files)
        self._process = CONTEXT.Process(target=_run, args=work)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)

    def communicate(self, timeout=600):
        self._process.join(timeout)
        if self.poll() is None:
            self.kill()
            raise TimeoutError
        return tuple(file.read_text() for file in self._files)


def forked_script(code, *arguments):
    """Run Python code in a fork, and give what it printed."""
    Path("script.py").write_text(code)
    process = Fork("script.py", *arguments)
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output


def _run(arguments, variables, folder, files):
    import torch

    torch.set_num_threads(1)
    os.chdir(folder)
    os.environ.update(variables)
    for descriptor, file in enumerate(files, 1):
        os.dup2(os.open(file, os.O_WRONLY | os.O_CREAT), descriptor)
    is_module = arguments[0] == "-m"
    sys.argv = arguments[1:] if is_module else arguments
    (runpy.run_module if is_module else runpy.run_path)(sys.argv[0], run_name="__main__")
