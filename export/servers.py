"""Writing the script that serves a model, so that its folder is all that has to be handed over."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path

from mpcache.errors import MpcacheError
from mpcache.runs.run import Run
from mpcache.runtime.outputs import DIGEST_NAME, FileKind, claim

SERVER = "serve.py"


def _last_line(digest: str) -> bytes:
    return f"# {DIGEST_NAME}: {digest}\n".encode()


SCRIPT = FileKind("a serve.py", b"a model that mpcache exported", _last_line, was_always_sealed=True)


@contextmanager
def server_beside(model: Path, run: Run, force: bool) -> Iterator[str]:
    """Claim the script's path, and write it once the block has exported the model."""
    preprocessing = run.backbone.preprocessing
    if not run.tokenizer and (preprocessing.bands or preprocessing.window):
        raise MpcacheError(
            "serve.py reads ordinary 8-bit pictures, and this model needs its bands or window applied. "
            "Leave out --serve, and follow 'Other images' in docs/serving.md."
        )
    script = resources.files(__package__) / ("serve_text.py" if run.tokenizer else "serve_images.py")
    with claim(model.with_name(SERVER), SCRIPT, force) as output:
        yield str(output.path)
        with output.replacement() as scratch:
            scratch.write_bytes(script.read_bytes())
