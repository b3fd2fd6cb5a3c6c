"""The `phi-qnn` program."""

import logging
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import typer

from phi_qnn.cli import comparing, deploying, exporting, generating, phone
from phi_qnn.errors import PhiQnnError

app = typer.Typer(
    help="Take a Hugging Face Phi model to a Snapdragon NPU. "
    "Try: phi-qnn export microsoft/phi-1_5 -o bundle",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (
    exporting.plan,
    exporting.quantize,
    exporting.export,
    generating.run,
    generating.chat,
    comparing.compare,
    phone.stage,
    phone.doctor,
):
    app.command()(command)
app.command(cls=deploying.DeployCommand)(deploying.deploy)


def main() -> None:
    _send_library_chatter_to_log()
    # By default torch's idle threads spin so long that one other busy program slows it tenfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Huge pages spare large tensors most of their page faults.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except PhiQnnError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check that path, its permissions and the free disk space.")
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            typer.echo(
                "Stopped. An export goes on where it was if you run the same command again.",
                err=True,
            )
        raise


def _send_library_chatter_to_log() -> None:
    """Our own messages are printed, never logged."""
    log: logging.Handler = logging.NullHandler()
    with suppress(OSError):  # a read-only home costs only the log
        folder = Path(typer.get_app_dir("phi-qnn"))
        folder.mkdir(parents=True, exist_ok=True)
        log = logging.FileHandler(folder / "libraries.log", "w")

    class ToLog(logging.Logger):
        """torch and transformers give their loggers handlers that write to the terminal."""

        def callHandlers(self, record: logging.LogRecord) -> None:
            log.handle(record)

    logging.setLoggerClass(ToLog)
    logging.getLogger().addHandler(log)
    logging.captureWarnings(True)
