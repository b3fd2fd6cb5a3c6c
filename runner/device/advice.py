"""What the runner's known failures mean, and what to do about them."""

import re
from textwrap import indent

from phi_qnn.errors import PhiQnnError

LOG_LINES = 15

_REBUILD = "Build ExecuTorch 1.4.0 or later for Android, and pass it with --build-folder."

# The first match wins, so causes stand before their consequences. {soc} and {release} are the
# bundle's.
_ADVICE = {
    r"(?:err\w*|code|status)\W+(?:5005|0x138d)\b": (
        "The model is compiled for {soc}, and this phone's NPU refuses it. "
        "Export it again with the phone's chip as --soc."
    ),
    r"(?:err\w*|code|status)\W+(?:5000|0x1388)\b|newer context binary|version [\d.]+ is not supp": (
        "The phone's QNN libraries are older than the compiler. "
        "Push those of QNN {release}, from QNN_SDK_ROOT or the --build-folder."
    ),
    r"(?:err\w*|code|status)\W+(?:1008|0x3f0)\b|stub lib id mismatch": (
        "The QNN libraries come from different releases. "
        "Push Htp, Stub and Skel all from QNN {release}."
    ),
    r"failed to load skel|(?:err\w*|code|status)\W+14001\b": (
        "The NPU did not load its Skel library. Push the unsigned one for {soc} from "
        "QNN {release}, and check that the phone lets adb's shell use the NPU."
    ),
    r"(?:err\w*|code|status)\W+(?:1002|0x3ea)\b|failed to find available pd": (
        "A shard does not fit in the NPU's memory. "
        "Export with a larger --num-sharding or a smaller --max-seq-len."
    ),
    r"cannot link executable|cannot open qnn library|error while loading shared": (
        "A library is missing or not made for Android. Push the build folder's backend "
        "library and the aarch64-android libraries of QNN {release}."
    ),
    r"not executable|exec format error": f"The runner is not built for this phone. {_REBUILD}",
    r"unknown command line flag|unsupported decoder model|failed to load tokenizer": (
        f"The runner is too old. {_REBUILD}"
    ),
    r"failed to allocate|bad_alloc|out of memory|^exit status 137$": (
        "The phone ran out of memory. Close other apps, or export with --ptq 16a4w_block "
        "or a smaller --max-seq-len."
    ),
    r"execute failed": (
        "The NPU failed in the middle of the run. Let the phone cool, close other apps "
        "that use it, and try again."
    ),
}
_UNKNOWN = "Run `phi-qnn doctor` with this bundle, and check that the runner is 1.4.0 or later."


def runner_failure(log: str, status: int, soc: str, release: str) -> PhiQnnError:
    lines = [line[:300] for line in dict.fromkeys(log.splitlines()) if line.strip()]
    lines.append(f"exit status {status}")
    flags = re.IGNORECASE | re.MULTILINE
    matches = (
        advice.format(soc=soc, release=release)
        for pattern, advice in _ADVICE.items()
        if re.search(pattern, "\n".join(lines), flags)
    )
    tail = indent("\n".join(lines[-LOG_LINES:]), "  ")
    return PhiQnnError(
        f"The runner failed on the phone. {next(matches, _UNKNOWN)} Its log ends with:\n{tail}"
    )
