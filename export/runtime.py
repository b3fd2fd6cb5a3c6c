"""Running a program with ExecuTorch's runtime. Only a worker process imports this module."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import torch
from executorch.runtime import Runtime


def execute(program: Path, method: str, inputs: list[np.ndarray]) -> list[np.ndarray]:
    outputs = _method(program, method).execute([torch.from_numpy(array) for array in inputs])
    return [output.numpy() for output in outputs]


@cache
def _program(path: Path) -> Any:
    return Runtime.get().load_program(path)


@cache
def _method(path: Path, name: str) -> Any:
    return _program(path).load_method(name)
