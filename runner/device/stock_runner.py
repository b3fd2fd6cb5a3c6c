"""One call of ExecuTorch's qnn_llama_runner: its command line and what it leaves behind."""

import json
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from phi_qnn.errors import PhiQnnError
from phi_qnn.export.manifest import Manifest
from phi_qnn.runner.device.advice import runner_failure
from phi_qnn.runner.device.folder import ROOT, PhoneFolder
from phi_qnn.runner.device.id_tokenizer import DECODER_MODEL_VERSION, IdTokenizer
from phi_qnn.runner.device.runtime import RUNNER
from phi_qnn.runner.device.staging import ID_TOKENIZER
from phi_qnn.runner.model import Timing

EVAL_MODES = {"kv": 0, "hybrid": 1, "lookahead": 2}
# The NPU's loader separates folders by semicolons. Ours is first, as some phones carry a QNN.
NPU_LIBRARY_PATH = f"{ROOT};/vendor/lib/rfsa/adsp;/vendor/dsp/cdsp;/system/lib/rfsa/adsp;/dsp"

Flags = dict[str, object]


@dataclass(frozen=True)
class Report:
    statistics: dict[str, float]
    log: str
    result: Path

    @property
    def timing(self) -> Timing:
        start, first, end = (
            self.statistics[f"{moment}_ms"] / 1000
            for moment in ("inference_start", "first_token", "inference_end")
        )
        # Lookahead's accepted guesses cost no pass.
        accepted = sum(map(int, re.findall(r"n_accept = (\d+)", self.log)[:1]))
        return Timing(
            int(self.statistics["generated_tokens"]) - accepted, first - start, end - first
        )


class StockRunner:
    def __init__(self, folder: PhoneFolder, manifest: Manifest, ids: IdTokenizer) -> None:
        self._folder = folder
        self._manifest = manifest
        self._program = manifest.compiled()
        self._ids = ids

    def generate(
        self, program: str, ids: list[int], count: int, temperature: float
    ) -> tuple[list[int], Timing]:
        """Up to `count` new tokens, or a few more under lookahead."""
        shape = self._manifest.shape
        flags: Flags = {
            "eval_mode": EVAL_MODES[shape.model_mode],
            "seq_len": len(ids) + count,
            "temperature": code_temperature(temperature, self._program.logits.scale),
            **(shape.lookahead.model_dump() if shape.lookahead else {}),
        }
        with self._call(program, ids, flags, "output_path") as report:
            tokens = self._ids.read(report.result.read_text("utf-8", "replace"))
        # The statistics leave out the token that the prompt's last row gives.
        _check_whole("tokens", len(tokens), int(report.statistics["generated_tokens"]) + 1)
        return tokens, report.timing

    def logits(self, program: str, ids: list[int]) -> torch.Tensor:
        """Only mode 0 dumps logits. It feeds the prompt to the decode graph, whatever its rows."""
        # This seq_len allows no decode call, which mode 0 could not make on a lookahead graph.
        flags: Flags = {"eval_mode": 0, "seq_len": len(ids) + 1, "temperature": 0}
        with self._call(program, ids, flags, "dump_logits_path") as report:
            codes = np.fromfile(report.result, "<u2")
        width, rows = self._manifest.architecture.vocab_size, self._manifest.shape.decode_rows
        _check_whole("logits", codes.size, -(-len(ids) // rows) * rows * width)
        real = torch.from_numpy(codes.reshape(-1, width)[: len(ids)].astype(np.float32))
        return real.sub_(self._program.logits.zero_point).mul_(self._program.logits.scale)

    @contextmanager
    def _call(self, program: str, ids: list[int], flags: Flags, wanted: str) -> Iterator[Report]:
        """Run, and fetch the file that the flag `wanted` names."""
        phone = self._folder.phone
        with self._folder.scratch() as remote, TemporaryDirectory() as local:
            prompt, result = Path(local, "prompt"), Path(local, "result")
            np.array(ids, "<u8").tofile(prompt)
            phone.push(prompt, f"{ROOT}/{remote}/prompt")
            files = {
                "model_path": program,
                "tokenizer_path": ID_TOKENIZER,
                "tokenized_prompt": f"{remote}/prompt",
                "output_path": f"{remote}/output",
                "performance_output_path": f"{remote}/speed",
                wanted: f"{remote}/result",
            }
            statistics, log = self._execute(files | flags)
            phone.pull(f"{ROOT}/{remote}/result", result)
            yield Report(statistics, log, result)

    def _execute(self, flags: Flags) -> tuple[dict[str, float], str]:
        phone = self._folder.phone
        words = [f"./{RUNNER}", "--shared_buffer", "--decoder_model_version", DECODER_MODEL_VERSION]
        words += [word for name, value in flags.items() for word in (f"--{name}", str(value))]
        # With exec, the runner has the printed process id, and ends when adb hangs up.
        status, log = phone.execute(
            f"cd {ROOT} && export LD_LIBRARY_PATH={ROOT} "
            f"ADSP_LIBRARY_PATH={shlex.quote(NPU_LIBRARY_PATH)} "
            f"&& echo process $$ && exec {shlex.join(words)}"
        )
        # Some builds log only to logcat. Asking also tells a lost link from a failed run.
        process = re.search(r"^process (\d+)", log, re.MULTILINE)
        log += "\n" + phone.shell(f"logcat -d --pid={process[1]} || true" if process else "true")
        # The runner exits 0 after most failures, and carries on after a failed prefill call.
        line = re.search(r"PyTorchObserver (\{.*\})", log)
        if not line or "execute failed" in log:
            raise runner_failure(log, status, self._program.soc, self._program.qnn_release)
        return json.loads(line[1]), log


def code_temperature(temperature: float, scale: float) -> float:
    """The runner samples from the logits' integer codes, which are 1 / scale times as far apart."""
    # Beyond these bounds its float32 arithmetic overflows, and the limit is reached anyway.
    return 0.0 if temperature / scale < 1e-3 else min(temperature / scale, 1e30)


def _check_whole(what: str, found: int, expected: int) -> None:
    if found != expected:
        raise PhiQnnError(
            f"The runner wrote {found:,} {what} where {expected:,} were due. "
            "Free some storage on the phone, and run the command again."
        )
