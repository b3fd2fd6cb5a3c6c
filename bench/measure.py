"""Time a command and find its peak memory, summed over all its processes.

python bench/measure.py COMMAND...
"""

import json
import os
import subprocess
import sys
import time
from contextlib import suppress

import psutil


def measure(command: list[str], **popen_options: object) -> dict[str, float]:
    """Memory is resident size, so pages that processes share count once for each of them."""
    start, cpu, peak = time.perf_counter(), sum(os.times()[2:4]), 0
    with psutil.Popen(command, **popen_options) as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak = max(peak, sum(member.memory_info().rss for member in family))
            time.sleep(0.1)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": sum(os.times()[2:4]) - cpu,
        "peak_gib": peak / 2**30,
    }


if __name__ == "__main__":
    print(json.dumps(measure(sys.argv[1:])))
