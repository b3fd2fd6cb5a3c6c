"""Whether a phone has the chip, the memory and the storage for a bundle."""

import re
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from rich.filesize import decimal

from phi_qnn.configs.socs import Soc, all_socs
from phi_qnn.errors import PhiQnnError
from phi_qnn.runner.device.adb import Phone
from phi_qnn.runner.device.folder import PARENT, PARTIAL, HostFile, PhoneFolder

SPARE_STORAGE = 64 * 2**20
SPARE_MEMORY = 256 * 2**20


@dataclass(frozen=True)
class Finding:
    subject: str
    status: Literal["ok", "warning", "failed"]
    detail: str


def require(findings: Iterable[Finding]) -> None:
    """Report the warnings, and stop with every failure at once."""
    failures = []
    for finding in findings:
        if finding.status == "warning":
            print(finding.detail, file=sys.stderr)
        elif finding.status == "failed":
            failures.append(finding.detail)
    if failures:
        raise PhiQnnError(" ".join(failures))


def chip_name(phone: Phone) -> str:
    """Empty before Android 12."""
    return phone.shell("getprop ro.soc.model")


def known_chip(name: str) -> Soc | None:
    """Phones add suffixes for speed bins, as in SM8650-AB."""
    return next((soc for soc in all_socs().values() if name.upper().startswith(soc.name)), None)


def check_chip(name: str, wanted: Soc | None) -> Finding:
    soc = known_chip(name)
    if soc and wanted and soc != wanted:
        wrong = f"Wrong chip: the phone has {soc.name}, and the model is for {wanted.name}."
        return Finding("chip", "failed", f"{wrong} Export it for {soc.name}.")
    if soc:
        return Finding("chip", "ok", f"{soc.name}, HTP V{soc.htp}")
    if name and not re.match(r"(S[MACGW]|QC[MS]|SXR|CQ)\d", name.upper()):
        wrong = f"Wrong chip: the phone has {name}, which is no Snapdragon."
        return Finding("chip", "failed", f"{wrong} Use a phone with a Hexagon NPU.")
    doubt = f"The phone's chip is {name or 'not reported'}, so it cannot be checked."
    return Finding("chip", "warning", f"{doubt} Its NPU must be the one the model is compiled for.")


def check_memory(phone: Phone, needed: int) -> Finding:
    sizes = dict(re.findall(r"(\w+):\s+(\d+) kB", phone.shell("cat /proc/meminfo")))
    # Android moves other apps to compressed swap to make room.
    free = sum(1024 * int(sizes.get(key, 0)) for key in ("MemAvailable", "SwapFree"))
    free = min(free, 1024 * int(sizes["MemTotal"]))
    remedy = "Close other apps, or export with --ptq 16a4w_block or a smaller --max-seq-len."
    return _check_room("memory", free, needed + SPARE_MEMORY, remedy)


def check_storage(folder: PhoneFolder, to_push: Mapping[str, HostFile]) -> Finding:
    # The columns end with Available, Use% and Mounted on.
    free = 1024 * int(folder.phone.shell(f"df -k {PARENT}").split()[-3])
    replaced = folder.size(*to_push, *(name + PARTIAL for name in to_push))
    growth = max(0, sum(file.size for file in to_push.values()) - replaced)
    return _check_room("storage", free, growth + SPARE_STORAGE, "Delete something from it.")


def _check_room(subject: str, free: int, needed: int, remedy: str) -> Finding:
    sizes = f"{decimal(free)} free, {decimal(needed)} needed"
    if free < needed:
        return Finding(subject, "failed", f"The phone has too little {subject}: {sizes}. {remedy}")
    return Finding(subject, "ok", sizes)
