"""What a compile worker is asked to do, and what it leaves behind."""

import time
from dataclasses import dataclass
from pathlib import Path

from phi_qnn.configs.files import Record
from phi_qnn.export.lowering import ShardSource, lower

# ExecuTorch shares one loaded context between all blobs that agree in these bytes.
_SIGNATURE = slice(4, 12)


class Target(Record):
    soc: str
    share_weights: bool
    share_spill_fill: bool
    share_buffers: bool


class Argument(Record):
    slot: str
    shape: tuple[int, ...]
    dtype: str


class CompiledShard(Record):
    arguments: dict[str, list[Argument]]
    """For each method, the delegate call's inputs and then its outputs."""
    spill_fill_bytes: int

    @staticmethod
    def is_done(blob: Path) -> bool:
        return blob.with_suffix(".json").exists()

    @classmethod
    def beside(cls, blob: Path) -> "CompiledShard":
        return cls.model_validate_json(blob.with_suffix(".json").read_bytes())

    def write_beside(self, blob: Path) -> None:
        """Marks the blob as whole."""
        partial = blob.with_suffix(".partial")
        partial.write_text(self.model_dump_json())
        partial.replace(blob.with_suffix(".json"))


@dataclass
class ShardJob:
    source: ShardSource
    options: bytes
    signature: bytes
    blob: Path

    def run(self) -> CompiledShard:
        from phi_qnn.export import qnn_binding

        graphs = lower(self.source)
        start = time.perf_counter()
        blob = qnn_binding.compile_graphs(graphs, self.options)
        print(f"Seconds in the compiler: {time.perf_counter() - start:.2f}", flush=True)
        blob[_SIGNATURE] = list(self.signature)
        self.blob.write_bytes(blob.data)
        del blob
        order, spill_fill = qnn_binding.inspect(self.blob.read_bytes(), self.options, list(graphs))
        arguments = {}
        for method, graph in graphs.items():
            outputs = sorted(graph.outputs.items(), key=lambda o: order[method].index(o[1].name))
            arguments[method] = [
                Argument(slot=slot, shape=tensor.shape, dtype=tensor.dtype)
                for slot, tensor in [*graph.inputs.items(), *outputs]
            ]
        return CompiledShard(arguments=arguments, spill_fill_bytes=spill_fill)
