"""A real adb server of the tests' own, which sees no phone but the ones they attach."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import pytest


def wait_until(condition):
    for _ in range(3000):
        if condition():
            return
        time.sleep(0.01)
    raise TimeoutError


def adb(*arguments):
    return subprocess.run(["adb", *arguments], capture_output=True, text=True, timeout=60).stdout


@contextmanager
def private_server(home):
    assert shutil.which("adb"), "These tests need adb; on Debian, `apt install adb`."
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]

    def listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with pytest.MonkeyPatch.context() as patch:
        for name in ("ADB_SERVER_SOCKET", "ANDROID_ADB_SERVER_ADDRESS", "ANDROID_SERIAL"):
            patch.delenv(name, raising=False)
        for name in ("ADB_EMU", "ADB_MDNS", "ADB_USB"):
            patch.setenv(name, "0")
        patch.setenv("ANDROID_ADB_SERVER_PORT", str(port))
        # The server makes its key under HOME.
        environment = os.environ | {"HOME": str(home), "ADB_VENDOR_KEYS": ""}
        with subprocess.Popen(
            ["adb", "nodaemon", "server"], env=environment, stderr=subprocess.DEVNULL
        ) as server:
            try:
                wait_until(listening)
                yield
            finally:
                server.kill()


def attach(phone):
    detach(phone)
    # `adb connect` waits many seconds for a phone that stays silent.
    with subprocess.Popen(["adb", "connect", phone.serial], stdout=subprocess.DEVNULL) as client:
        wait_until(lambda: f"{phone.serial}\t{phone.state}" in adb("devices"))
        client.kill()


def detach(phone):
    adb("disconnect", phone.serial)
    wait_until(lambda: phone.serial not in adb("devices"))
