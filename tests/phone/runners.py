"""What executes on the test phone when its shell starts qnn_llama_runner."""

import argparse
import copy
import json
import os
import shutil
import subprocess
import time
from contextlib import ExitStack

import numpy as np
import torch
from pytorch_tokenizers import CppHFTokenizer

import phi_qnn
from phi_qnn.export.manifest import FileRecord
from phi_qnn.export.toolchain import worker_environment
from phi_qnn.export.twin import emulator_stages
from phi_qnn.runner.sampling import sample
from phi_qnn.runner.session import Session

FLAGS = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False)
FLAGS.add_argument("--shared_buffer", action="store_true")
FLAGS.add_argument("--decoder_model_version", choices=["phi_4_mini"])
FLAGS.add_argument("--temperature", type=float)
for name in ("eval_mode", "seq_len", "ngram", "window", "gcap"):
    FLAGS.add_argument(f"--{name}", type=int)
for name in ("model", "tokenizer", "output", "performance_output", "dump_logits"):
    FLAGS.add_argument(f"--{name}_path")
FLAGS.add_argument("--tokenized_prompt")


class Emulators(ExitStack):
    """The bundles that tests push, each loaded on the emulator once."""

    def __init__(self, scratch):
        super().__init__()
        self.scratch, self.folders, self.models = scratch, set(), {}

    def model(self, folder):
        self.folders.add(folder)
        if folder not in self.models:
            self.models[folder] = self.enter_context(phi_qnn.load(folder, on="emulator"))
        return self.models[folder]

    def runnable(self, pushed):
        """The bundle that a pushed program is from, and the file to execute for it."""
        record = FileRecord.of(pushed)
        for bundle in map(phi_qnn.Bundle.open, filter(phi_qnn.Bundle.exists, self.folders)):
            for index, program in enumerate(bundle.programs()):
                if bundle.manifest.files[program.name] != record:
                    continue
                if bundle.manifest.shape.model_mode == "kv":
                    return bundle, shutil.copy(pushed, self.scratch / record.sha256)
                # The emulator refuses weights that two graphs share.
                return bundle, emulator_stages(bundle)[0].programs[index]
        raise ValueError("the pushed program is damaged")


class EmulatedRunner:
    """Follows the stock runner's rules, but for lookahead's guessing."""

    def __init__(self, emulators):
        self.emulators = emulators

    def __call__(self, folder, arguments):
        flags = FLAGS.parse_args(arguments)
        bundle, program = self.emulators.runnable(folder / flags.model_path)
        shape, encoding = bundle.manifest.shape, bundle.manifest.program.logits
        backend = copy.copy(self.emulators.model(bundle.folder).backend)
        backend._stages = [backend._stages[0]._replace(programs=[program])]
        session = Session(backend, shape.max_seq_len, 0)
        tokenizer = CppHFTokenizer()
        tokenizer.load(str(folder / flags.tokenizer_path))
        stops = {tokenizer.eos_tok(), tokenizer.encode("<|end|>", 0, 0)[0]}
        prompt = np.fromfile(folder / flags.tokenized_prompt, "<u8").tolist()
        rows = shape.prompt_rows if flags.eval_mode else shape.decode_rows
        assert len(prompt) <= shape.max_seq_len - rows and len(prompt) < flags.seq_len
        assert flags.eval_mode == 0 or (shape.model_mode != "kv" and not flags.dump_logits_path)

        def codes(logits):
            return (logits / encoding.scale + encoding.zero_point).round()

        start = time.time()
        dump = codes(torch.cat(list(session.prefill(prompt))))
        tokens, first = [sample(dump[-1], flags.temperature)], time.time()
        while len(prompt) + len(tokens) < min(flags.seq_len, shape.max_seq_len):
            tokens.append(sample(codes(session.decode(tokens[-1])), flags.temperature))
            if tokens[-1] in stops:
                break
        text = flags.tokenized_prompt + "".join(map(tokenizer.decode, tokens))
        (folder / flags.output_path).write_text(text)
        if flags.dump_logits_path:
            dump.numpy().astype("<u2").tofile(folder / flags.dump_logits_path)
        moments = {"inference_start": start, "first_token": first, "inference_end": time.time()}
        statistics = {f"{name}_ms": int(moment * 1000) for name, moment in moments.items()}
        statistics["generated_tokens"] = len(tokens) - 1
        return 0, f"\nPyTorchObserver {json.dumps(statistics)}\n"


class RealRunner:
    """An x86 build of ExecuTorch's own runner."""

    def __init__(self, emulators):
        self.emulators = emulators

    def __call__(self, folder, arguments):
        _, program = self.emulators.runnable(folder / FLAGS.parse_args(arguments).model_path)
        # A flag's last value counts. x86 has no memory to share with an NPU.
        for_x86 = ["--noshared_buffer", "--model_path", program]
        done = subprocess.run(
            [os.environ["QNN_LLAMA_RUNNER"], *arguments, *for_x86],
            cwd=folder,
            env=worker_environment(),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        return done.returncode % 256, done.stdout
