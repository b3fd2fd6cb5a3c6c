"""Compiling shards side by side in worker processes, and assembling them into programs."""

import os
import shutil
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

from phi_qnn.export.lowering import ShardSource
from phi_qnn.export.manifest import PROGRAMS, ProgramRecord, code_digest, digest_of
from phi_qnn.export.shard_job import CompiledShard, ShardJob, Target
from phi_qnn.export.shards import ShardPlanner
from phi_qnn.export.toolchain import qnn_release
from phi_qnn.export.worker import Worker
from phi_qnn.export.workspace import empty_but_for
from phi_qnn.progress import progress
from phi_qnn.quantize.part import QuantizedPart, part_file
from phi_qnn.static_model.architecture import HEAD
from phi_qnn.static_model.rope import rope_tables

_REMEDY = (
    "Run the same command again to go on from the shards that are done; "
    "--jobs 1 or a higher --num-sharding needs less memory."
)


@dataclass
class Compiler:
    planner: ShardPlanner
    shards: list[list[str]]
    weights: Path
    """The folder that holds the quantized parts."""
    weights_key: str
    logs: Path
    for_emulator: bool = False

    def __post_init__(self) -> None:
        soc, on_phone = self.planner.soc, not self.for_emulator
        # The emulator refuses all three kinds of sharing.
        self.target = Target(
            soc=soc.name,
            share_weights=on_phone and soc.shares_weights and len(self.planner.shape.methods) > 1,
            share_spill_fill=on_phone and len(self.shards) > 1,
            share_buffers=on_phone,
        )
        inputs = [self.weights_key, self.planner.shape, self.shards, self.target, qnn_release()]
        self.key = digest_of([*inputs, code_digest("export", "static_model", "quantize")])

    def build(self, output: Path, jobs: int | None = None) -> ProgramRecord:
        """Write the programs into `output`, reusing shards that a stopped run left there."""
        scratch = empty_but_for(output / "shards", self.key)
        blobs = [scratch / f"{index}.bin" for index in range(len(self.shards))]
        logits = QuantizedPart.read(self.weights / part_file(HEAD), None).encodings[HEAD]
        architecture, shape = self.planner.architecture, self.planner.shape
        metadata = {
            "get_n_layers": architecture.layers,
            "get_vocab_size": architecture.vocab_size,
            "get_max_seq_len": shape.max_seq_len,
            "get_max_context_len": shape.max_seq_len,
            "get_kv_io_bit_width": self.planner.recipe.cache_bits,
            "get_logits_scale": logits.scale,
            "get_logits_zero_point": logits.zero_point,
        }
        offsets = [0, shape.max_seq_len] if architecture.rope_boundary(shape) else [0]
        self.logs.mkdir(parents=True, exist_ok=True)
        with Worker("Assembling the program", self.logs / "assemble.log", _REMEDY) as assembler:
            options = assembler.call("phi_qnn.export.program:backend_options", self.target)
            self._compile_missing(blobs, options, jobs)
            compiled = {blob: CompiledShard.beside(blob) for blob in blobs}
            for name, offset in zip(PROGRAMS, offsets):
                arguments = (output / name, architecture, self.target, compiled, metadata, offset)
                assembler.call("phi_qnn.export.program:write_program", *arguments)
        shutil.rmtree(scratch.parent)
        return ProgramRecord(
            soc=self.target.soc, qnn_release=qnn_release(), shards=self.shards, logits=logits
        )

    def _compile_missing(self, blobs: list[Path], options: bytes, jobs: int | None) -> None:
        architecture, shape = self.planner.architecture, self.planner.shape
        tables = {name: table.numpy() for name, table in rope_tables(architecture, shape).items()}
        # The longest first, so that no core idles through it at the end.
        waiting = [index for index, blob in enumerate(blobs) if not CompiledShard.is_done(blob)]
        waiting.sort(key=lambda index: -len(self.shards[index]))
        memory = {index: self.planner.compile_memory(self.shards[index]) for index in waiting}
        # Half of the machine's memory stays with the user's other programs.
        host = psutil.virtual_memory()
        room = float("inf") if jobs else min(host.available, host.total / 2)
        jobs = jobs or len(os.sched_getaffinity(0))
        running: dict[Future[None], int] = {}

        def compile_one(index: int, worker: Worker) -> None:
            source = ShardSource(architecture, shape, self.weights, self.shards[index], tables)
            signature = bytes.fromhex(digest_of([self.key, index]))[:8]
            with worker:
                job = ShardJob(source, options, signature, blobs[index])
                worker.call("phi_qnn.export.shard_job:ShardJob.run", job).write_beside(job.blob)

        label = "Compiling for the emulator" if self.for_emulator else "Compiling"
        total = sum(len(self.shards[index]) for index in waiting)
        # Leaving `workers` ends the processes, which frees the pool's threads.
        with progress(label, total) as advance, ThreadPoolExecutor(jobs) as pool:
            with ExitStack() as workers:
                while waiting or running:
                    free = room - sum(memory[index] for index in running.values())
                    fitting = [index for index in waiting if not running or memory[index] <= free]
                    if fitting and len(running) < jobs:
                        waiting.remove(index := fitting[0])
                        log = self.logs / f"shard-{index}.log"
                        worker = Worker(f"Compiling shard {index}", log, _REMEDY)
                        workers.callback(worker.close)
                        running[pool.submit(compile_one, index, worker)] = index
                        continue
                    for future in wait(running, return_when=FIRST_COMPLETED).done:
                        future.result()
                        advance(len(self.shards[running.pop(future)]))
