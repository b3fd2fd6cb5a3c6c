"""What the test phone is made of: a folder for its storage, and a shell with its commands."""

import os
import shutil
import socket
import subprocess
import threading
from contextlib import suppress
from pathlib import Path

from phone.daemon import Link

STORAGE = "/data/local/tmp"
FOLDER = f"{STORAGE}/phi-qnn"
TOYBOX_COMMANDS = ["cat", "chmod", "find", "grep", "head", "mkdir", "mv", "rm", "sha256sum", "stat"]
COMMANDS = {
    "getprop": 'case $1 in ro.soc.model) echo "$CHIP";; ro.product.model) echo Test Phone;; esac',
    "logcat": 'echo "$LOGCAT"',
    "df": "echo Filesystem 1K-blocks Used Available Use% Mounted on\n"
    'echo /dev/block/dm-1 99999999 1 "$FREE_KB" 1% /data',
}
# Stands where the runner binary would, and hands its command line to `Android.runner`.
RUNNER_SCRIPT = '#!/bin/sh\nprintf "%s\\n" "$ADSP_LIBRARY_PATH" "$@" > "$RUNNER_CALL"\n'


class Android:
    def __init__(self, home: Path, runner, state="device"):
        self.home, self.runner, self.state = home, runner, state
        self.chip, self.logcat = "SM8750", ""
        self.free_storage, self.free_memory = 2**35, 2**33
        self.on_data = lambda name, data: data
        self.pushed, self.scripts, self.runs, self.links = [], [], [], []
        self.path(STORAGE).mkdir(parents=True)
        self._install_commands()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.serial = f"127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _install_commands(self):
        """Android's own shell and tools where they are installed, since their options differ."""
        (commands := self.home / "bin").mkdir()
        (commands / "sh").symlink_to(shutil.which("mksh") or "/bin/sh")
        for name in TOYBOX_COMMANDS:
            (commands / name).symlink_to(shutil.which("toybox") or shutil.which(name))
        for name, script in COMMANDS.items():
            (commands / name).write_text(f"#!/bin/sh\n{script}\n")
            (commands / name).chmod(0o755)

    def _accept(self):
        with suppress(OSError):
            while True:
                self.links.append(link := Link(self, self.listener.accept()[0]))
                threading.Thread(target=link.serve, daemon=True).start()

    def drop_link(self):
        """Pull the cable. The phone stays offline until its state is set again."""
        self.state = "offline"
        for link in self.links:
            link.drop()

    def close(self):
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()
        self.drop_link()

    def path(self, name):
        assert name.startswith(STORAGE) and ".." not in name
        return self.home / name.lstrip("/")

    def files(self):
        """Everything in its storage, by the phone's path."""
        found = (path for path in (self.home / "data").rglob("*") if path.is_file())
        return {f"/{path.relative_to(self.home)}" for path in found}

    def shell(self, script):
        self.scripts.append(script)
        meminfo, call = self.home / "meminfo", self.home / f"call-{threading.get_ident()}"
        meminfo.write_text(f"MemTotal: {2**24} kB\nMemAvailable: {self.free_memory // 1024} kB\n")
        local = script.replace(STORAGE, str(self.path(STORAGE)))
        done = subprocess.run(
            [self.home / "bin/sh", "-c", local.replace("/proc/meminfo", str(meminfo))],
            cwd=self.home,
            env={
                "PATH": str(self.home / "bin"),
                "CHIP": self.chip,
                "LOGCAT": self.logcat,
                "FREE_KB": str(self.free_storage // 1024),
                "RUNNER_CALL": os.fspath(call),
            },
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
        if not call.exists():
            return done.returncode, done.stdout
        npu_path, *arguments = call.read_text().splitlines()
        call.unlink()
        if str(self.path(FOLDER)) not in npu_path.split(";"):
            return 0, done.stdout + b"QnnDsp <E> Failed to load skel, error: 4000\n"
        self.runs.append(arguments)
        try:
            status, output = self.runner(self.path(FOLDER), arguments)
        except Exception as error:
            status, output = 134, repr(error)
        return status, done.stdout + output.encode()


def write_build_folder(folder, release, runner_text=""):
    """ExecuTorch's layout. Each library holds only the stamp by which Qualcomm marks a release."""
    files = {
        "examples/qualcomm/oss_scripts/llama/qnn_llama_runner": f"{RUNNER_SCRIPT}# {runner_text}",
        "backends/qualcomm/libqnn_executorch_backend.so": "backend",
    }
    for name in ("Htp", "System", "HtpV79Stub", "HtpV79Skel"):
        files[f"libQnn{name}.so"] = f"\x7fELF\0{name}\0v{release}.260101120000\0"
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder
