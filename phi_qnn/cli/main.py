"""The `phi-qnn` program."""

import logging
import signal
import sys

import typer

from phi_qnn.cli import comparing, exporting, generating, phone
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
app.command(cls=phone.DeployCommand)(phone.deploy)


def main() -> None:
    _silence_libraries()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app()
    except PhiQnnError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(f"Error: {error}. Check that path, its permissions and the free disk space.")
    except SystemExit as stop:
        if stop.code == 128 + signal.SIGINT:
            typer.echo("Stopped, with nothing lost. Run the same command again to go on.", err=True)
        raise


def _silence_libraries() -> None:
    """Our own messages are printed, never logged."""
    logging.disable()
    logging.captureWarnings(True)
