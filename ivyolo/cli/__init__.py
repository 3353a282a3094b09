"""The command line. Each command imports what it needs, so ``--help`` does not wait for torch."""

import logging
import os
import signal
import sys
from typing import Annotated

import typer
from typer import Option

from ivyolo import __version__
from ivyolo.cli import (
    calibrate,
    check_data,
    demo,
    doctor,
    evaluate,
    export,
    info,
    predict,
    register,
    train,
)
from ivyolo.errors import InputError

app = typer.Typer(
    help="Detect objects in pairs of visible and infrared images.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)

app.command("demo")(demo.demo)
app.command("train")(train.train)
app.command("eval")(evaluate.evaluate)
app.command("predict")(predict.predict)
app.command("export")(export.export)
app.command("calibrate")(calibrate.calibrate)
app.command("info")(info.info)
app.command("check-data")(check_data.check_data)
app.command("register")(register.register)
app.command("doctor")(doctor.doctor)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"ivyolo {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    pass


class _Messages(logging.Handler):
    """Prints to whatever standard error is now, which a progress bar redirects."""

    def emit(self, record: logging.LogRecord) -> None:
        if os.environ.get("RANK", "0") == "0":
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            print(prefix + record.getMessage(), file=sys.stderr)


def main() -> None:
    from ivyolo.allocator import keep_freed_memory

    keep_freed_memory()
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")  # our own messages say more
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that open files are finished
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    logger = logging.getLogger("ivyolo")
    logger.addHandler(_Messages())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        app(prog_name="ivyolo")
    except (InputError, FloatingPointError) as error:
        sys.exit(f"error: {error}")
    except OSError as error:
        sys.exit(
            f"error: {error.filename}: {error.strerror}" if error.filename else f"error: {error}"
        )
