"""From quantized parts to finished programs: each shard compiled, then all assembled."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from phi_qnn.export import slots
from phi_qnn.export.compile_queue import REMEDY, CompileQueue, Task
from phi_qnn.export.lowering import ShardSource
from phi_qnn.export.manifest import ProgramRecord, code_digest, digest_of, program_names
from phi_qnn.export.shard_job import CompiledShard, ShardJob, Target
from phi_qnn.export.shards import ShardPlanner, fill
from phi_qnn.export.toolchain import qnn_release
from phi_qnn.export.worker import Worker
from phi_qnn.export.workspace import empty_but_for
from phi_qnn.progress import progress
from phi_qnn.quantize.part import QuantizedPart, part_file
from phi_qnn.static_model.architecture import HEAD
from phi_qnn.static_model.rope import rope_tables, table_offset

# Compiled shards stay in this subfolder until the commit, for a run that stops before it.
SHARDS = "shards"
# The emulator has one address space of the NPU's, and failed to load 3.7 GB into it.
_EMULATOR_BYTES = 2_400_000_000


class Stage(NamedTuple):
    """Shards that are assembled together, once for each set of LongRoPE's factors."""

    shards: list[int]
    parts: list[str]
    programs: list[Path]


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
        # The emulator refuses shared weights, and has no use for the other kinds of sharing.
        self.target = Target(
            soc=soc.name,
            share_weights=on_phone and soc.shares_weights and len(self.planner.shape.methods) > 1,
            share_spill_fill=on_phone and len(self.shards) > 1,
            share_buffers=on_phone,
        )
        inputs = [self.weights_key, self.planner.shape, self.shards, self.target, qnn_release()]
        self.key = digest_of(
            [*inputs, code_digest("configs", "static_model", "quantize", "export")]
        )

    def stages(self, folder: Path) -> list[Stage]:
        """One, unless the model is more than the emulator can load at a time."""
        graphs = len(self.planner.shape.methods)
        sizes = [graphs * self.planner.graph_bytes(parts) for parts in self.shards]
        runs = fill(sizes, _EMULATOR_BYTES if self.for_emulator else sum(sizes))
        names = program_names(self.planner.architecture, self.planner.shape)
        return [
            Stage(
                run,
                [part for index in run for part in self.shards[index]],
                [folder / (f"{number}-{name}" if number else name) for name in names],
            )
            for number, run in enumerate(runs)
        ]

    @contextmanager
    def writing_to(self, output: Path, jobs: int | None = None) -> Iterator[Self]:
        """Shards that a stopped run left in `output` are reused. No worker outlives this."""
        self._output = output
        scratch = empty_but_for(output / SHARDS, self.key)
        self._blobs = [scratch / f"{index}.bin" for index in range(len(self.shards))]
        self.logs.mkdir(parents=True, exist_ok=True)
        tasks = [
            Task(index, len(parts), self.planner.compile_memory(parts))
            for index, parts in enumerate(self.shards)
            if not CompiledShard.is_done(self._blobs[index])
        ]
        with ExitStack() as self._open:
            queue = CompileQueue(tasks, jobs, self._job, self.logs)
            self._queue = self._open.enter_context(queue)
            yield self

    def part_written(self, part: str) -> None:
        """Lets shards whose parts are all there compile while later parts are quantized."""
        written = self.planner.architecture.parts.index(part)
        ends = (self.planner.architecture.parts.index(parts[-1]) for parts in self.shards)
        whole = sum(end <= written for end in ends)
        self._queue.start_early(whole, self.planner.quantize_memory())

    def finish(self) -> ProgramRecord:
        label = "Compiling for the emulator" if self.for_emulator else "Compiling"
        with progress(label, self._queue.remaining_work()) as advance:
            for task in self._queue.drain():
                advance(task.work)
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
        compiled = [(blob, CompiledShard.beside(blob)) for blob in self._blobs]
        offsets = [table_offset(architecture, shape, length) for length in (1, shape.max_seq_len)]
        for stage in self.stages(self._output):
            ends = slots.method_inputs(architecture, stage.parts), slots.method_outputs(stage.parts)
            shards = dict(compiled[index] for index in stage.shards)
            for path, offset in zip(stage.programs, offsets):
                arguments = (path, *ends, self.target, shards, metadata, offset)
                self._assembler.call("phi_qnn.export.program:write_program", *arguments)
        return ProgramRecord(
            soc=self.target.soc,
            qnn_release=qnn_release(),
            shards=self.shards,
            logits=logits,
            key=self.key,
        )

    @cached_property
    def _assembler(self) -> Worker:
        worker = Worker("Assembling the program", self.logs / "assemble.log", REMEDY)
        return self._open.enter_context(worker)

    @cached_property
    def _options(self) -> bytes:
        return self._assembler.call("phi_qnn.export.program:backend_options", self.target)

    def _job(self, index: int) -> ShardJob:
        architecture, shape = self.planner.architecture, self.planner.shape
        tables = {name: table.numpy() for name, table in rope_tables(architecture, shape).items()}
        source = ShardSource(architecture, shape, self.weights, self.shards[index], tables)
        signature = bytes.fromhex(digest_of([self.key, index]))[:8]
        return ShardJob(source, self._options, signature, self._blobs[index])
