"""The `mpcache` command, and the one place where errors become messages."""

import errno
import logging
from typing import Any

import click

from mpcache.cli import caches, inference, inspection, training
from mpcache.cli.output import StderrHandler, is_first_rank
from mpcache.cli.process import tune_process
from mpcache.errors import MpcacheError, is_out_of_memory
from mpcache.runtime.display import printable
from mpcache.runtime.progress import log
from mpcache.runtime.version import __version__

INTERRUPTED = 130
RESUMABLE = ("fit", "extract", "probe", "demo")
OUT_OF_MEMORY = "Out of memory. Use a smaller --batch-size or --max-memory, or a --device with more free."
FREE_SPACE = "Free some space and run the same command again; finished work is kept."
REMEDIES = {
    errno.ENOSPC: FREE_SPACE,
    errno.EDQUOT: FREE_SPACE,
    errno.EFBIG: "Use a file system that allows larger files, and run the same command again.",
    errno.EACCES: "Check the permissions, or choose another output with -o.",
    errno.EROFS: "Choose another output with -o.",
}


class Commands(click.Group):
    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        tune_process()
        return super().__call__(*arguments, **keywords)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        handler = StderrHandler()
        level = log.level
        log.addHandler(handler)
        log.setLevel(logging.INFO if is_first_rank() else logging.ERROR)
        try:
            return super().invoke(ctx)
        except MpcacheError as error:
            raise click.ClickException(printable(error)) from None
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            where = f"{error.filename}: " if error.filename else ""
            message = f"{where}{error.strerror or error}. {REMEDIES.get(error.errno or 0, '')}"
            raise click.ClickException(printable(message.strip())) from None
        except (KeyboardInterrupt, MemoryError, RuntimeError) as error:
            # Ctrl-C just inside a wait for a thread comes out as "cannot release un-acquired lock".
            if isinstance(error, KeyboardInterrupt) or isinstance(error.__context__, KeyboardInterrupt):
                advice = " Run the same command again; finished work is kept."
                click.echo(f"\nInterrupted.{advice if ctx.invoked_subcommand in RESUMABLE else ''}", err=True)
                ctx.exit(INTERRUPTED)
            if not is_out_of_memory(error):
                raise
            raise click.ClickException(OUT_OF_MEMORY) from None
        finally:
            log.removeHandler(handler)
            log.setLevel(level)


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, prog_name="mpcache")
def main() -> None:
    """From labelled images to a deployed classifier.

    \b
    Examples:
      mpcache demo
      mpcache fit photos/
      mpcache extract photos/ -o photos.zarr
      mpcache probe photos.zarr -o run
      mpcache export-onnx run -o model.onnx
    """


for command in (
    *(training.fit, caches.extract, training.probe, training.compare, inspection.suggest, inspection.audit),
    *(inference.export_onnx, inference.predict, inference.evaluate, inspection.recall, inspection.info),
    *(caches.verify, caches.compact, inspection.doctor, training.demo),
):
    main.add_command(command)
