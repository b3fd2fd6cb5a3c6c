"""Where Qualcomm's compiler and emulator are, and which release they are."""

import ctypes
import importlib.util
import os
import platform
import runpy
from pathlib import Path

from phi_qnn.configs.files import read_mapping
from phi_qnn.errors import PhiQnnError, explained

# Page faults cost the compiler a third of its time, unless it has huge pages and reuses them.
_MALLOC_TUNABLES = ":".join(
    f"glibc.malloc.{setting}"
    for setting in ("hugetlb=1", "mmap_max=0", f"trim_threshold={2**40}", "tcache_count=2000")
)


def library_folder() -> Path:
    """The SDK that QNN_SDK_ROOT names, or else Qualcomm's onnxruntime-qnn wheel."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        raise PhiQnnError(
            f"Qualcomm's compiler and emulator run on x86-64 Linux only, and this is "
            f"{platform.machine()} {platform.system()}. Use such a machine (WSL 2 is one)."
        )
    if root := os.environ.get("QNN_SDK_ROOT"):
        folder = Path(root, "lib", "x86_64-linux-clang")
        remedy = "Point QNN_SDK_ROOT at an SDK's top folder, or unset it."
    else:
        wheel = importlib.util.find_spec("onnxruntime_qnn")
        folder = Path(wheel.origin).parent if wheel and wheel.origin else Path("onnxruntime_qnn")
        remedy = "Install phi-qnn again, with its dependencies."
    if not (folder / "libQnnHtp.so").is_file():
        raise PhiQnnError(f"Qualcomm's libQnnHtp.so is not in {folder}. {remedy}")
    # The one library they need that a small system can lack.
    with explained("Qualcomm's libraries cannot load", "Install libatomic1.", OSError):
        ctypes.CDLL("libatomic.so.1")
    return folder


def qnn_release() -> str:
    folder = library_folder()
    if root := os.environ.get("QNN_SDK_ROOT"):
        path = Path(root, "sdk.yaml")
        with explained(f"{path} names no release", "Restore the SDK.", KeyError):
            return str(read_mapping(path)["version"])
    return runpy.run_path(str(folder / "build_and_package_info.py"))["qnn_version"]


def worker_environment() -> dict[str, str]:
    paths = [str(library_folder()), os.environ.get("LD_LIBRARY_PATH")]
    return os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, paths)),
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _MALLOC_TUNABLES),
        "OPENBLAS_NUM_THREADS": "1",  # numpy's idle threads would spin on another worker's core
        # ExecuTorch downloads an SDK of its own unless this is set.
        "QNN_SDK_ROOT": os.environ.get("QNN_SDK_ROOT", ""),
    }
