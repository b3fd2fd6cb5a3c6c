"""Everything that can be checked about the host and the phone without running a model."""

from collections.abc import Iterator
from contextlib import closing
from importlib.metadata import version
from pathlib import Path

from phi_qnn.configs.socs import DEFAULT_SOC, Soc, load_soc
from phi_qnn.errors import PhiQnnError
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.toolchain import qnn_release
from phi_qnn.runner.device import checks
from phi_qnn.runner.device.adb import Phone, adb_version
from phi_qnn.runner.device.checks import Finding
from phi_qnn.runner.device.deployment import Deployment
from phi_qnn.runner.device.folder import PhoneFolder
from phi_qnn.runner.device.runtime import Runtime
from phi_qnn.static_model.tokenizer import Tokenizer


def examine(
    bundle: Bundle | None, serial: str | None, host: str | None, build_folder: Path | None
) -> Iterator[Finding]:
    """Findings, as far as they can be had. Nothing on the phone is changed."""
    release = None
    try:
        release = qnn_release()
        yield Finding("toolchain", "ok", f"QNN {release}, ExecuTorch {version('executorch')}")
    except PhiQnnError as error:
        # A host without the compiler can still run a bundle that was exported elsewhere.
        yield Finding("toolchain", "warning", str(error))
    subject = "adb"
    try:
        yield Finding(subject, "ok", adb_version())
        subject = "phone"
        phone = Phone.find(serial, host)
        yield Finding(subject, "ok", f"{phone.serial}, {phone.shell('getprop ro.product.model')}")
        subject = "files"
        if bundle:
            tokenizer = Tokenizer(bundle.tokenizer_folder())
            with closing(Deployment(bundle, tokenizer, phone, build_folder)) as deployment:
                yield from deployment.findings()
        else:
            yield from findings_before_export(phone, None, release, build_folder)
    except PhiQnnError as error:
        yield Finding(subject, "failed", str(error))


def findings_before_export(
    phone: Phone, wanted: Soc | None, release: str | None, build_folder: Path | None
) -> Iterator[Finding]:
    """The checks that need no bundle."""
    chip, folder = checks.chip_name(phone), PhoneFolder(phone)
    yield checks.check_chip(chip, wanted)
    soc = wanted or checks.known_chip(chip) or load_soc(DEFAULT_SOC)
    runtime = Runtime(folder, soc, build_folder)
    yield checks.check_memory(phone, 0)
    yield checks.check_storage(folder, folder.differing(runtime.files))
    yield runtime.check_runner()
    yield runtime.check_libraries(release)
