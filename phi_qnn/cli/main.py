"""The `phi-qnn` program."""

import logging
import os
import signal
import sys
from pathlib import Path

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
    _send_library_chatter_to_log()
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


def _send_library_chatter_to_log() -> None:
    log = Path(typer.get_app_dir("phi-qnn"), "last.log")
    log.parent.mkdir(parents=True, exist_ok=True)
    logging.basicConfig(handlers=[logging.FileHandler(log, "w", delay=True)])
    logging.captureWarnings(True)
    # These three write to standard error themselves.
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    logging.getLogger("torch.utils._pytree").addFilter(lambda record: False)
