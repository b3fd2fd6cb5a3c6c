"""Export the same model with phi-qnn and with the peer, in one run.

python bench/export_speed.py WORK_FOLDER --calib wiki.valid.raw --text wiki.test.raw
python bench/export_speed.py WORK_FOLDER --calib wiki.valid.raw --full-size CONFIG_JSON

The second form exports random weights of that config, and extrapolates the peer from 1 and 3
layers with a small vocabulary, since the whole model would need more memory than a laptop has.
"""

import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path

import typer
from measure import measure
from random_checkpoint import write_random_checkpoint

import phi_qnn
from phi_qnn.export.toolchain import worker_environment
from phi_qnn.quantize.texts import read_token_ids
from phi_qnn.static_model.windows import cut_windows

PEER = [sys.executable, str(Path(__file__).with_name("peer.py"))]
PROGRAM = str(Path(sys.executable).with_name("phi-qnn"))
SMALL_MODEL = "smollm2_135m"
Figures = dict[str, float]


def export_ours(model: str, bundle: Path, flags: list[str]) -> Figures:
    shutil.rmtree(bundle, ignore_errors=True)
    start = time.time()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    figures = measure([PROGRAM, "export", model, "-o", str(bundle), *flags], **quiet)
    quantized = max(path.stat().st_mtime for path in bundle.glob("weights/*"))
    assembled = (bundle / "model.pte").stat().st_mtime
    logs = "".join(path.read_text() for path in bundle.glob(".phi-qnn/logs/shard-*"))
    in_compiler = sum(map(float, re.findall(r"Seconds in the compiler: (\S+)", logs)))
    return figures | {
        "start_and_quantize_seconds": quantized - start,
        "compile_and_assemble_seconds": assembled - quantized,
        "checksum_seconds": start + figures["seconds"] - assembled,
        "compiler_core_seconds": in_compiler,
        "compiler_share_of_cpu": in_compiler / figures["cpu_seconds"],
        "pte_bytes": (bundle / "model.pte").stat().st_size,
    }


def export_peer(model: str, folder: Path, calib: Path) -> Figures:
    subprocess.run([*PEER, "convert", model, folder], check=True)
    with (folder / "log.txt").open("w") as log:
        command = [*PEER, "export", str(folder), str(calib)]
        # Only the way to Qualcomm's libraries: our allocator settings would raise its memory.
        paths = {name: worker_environment()[name] for name in ("LD_LIBRARY_PATH", "QNN_SDK_ROOT")}
        figures = measure(command, env=os.environ | paths, stdout=log, stderr=log)
    return figures | {"pte_bytes": next(folder.glob("*.pte")).stat().st_size}


def score_ours(bundle: Path, text: Path) -> Figures:
    model = phi_qnn.load(bundle)
    windows = cut_windows(read_token_ids(text, model.tokenizer, 4096), model.shape.max_seq_len)
    start = time.perf_counter()
    for ids in windows:
        model.logits(ids)
    seconds = time.perf_counter() - start
    return {"kl": phi_qnn.compare_bundle(bundle, text=text).kl, "scoring_seconds": seconds}


def extrapolate_peer(config: Path, work: Path, calib: Path) -> Figures:
    runs = {}
    for layers in (1, 3):
        folder = work / f"layers-{layers}"
        write_random_checkpoint(str(config), folder, layers, vocab_size=49152)
        runs[layers] = export_peer(str(folder), folder / "peer", calib)
        shutil.rmtree(folder)
        print(f"peer, layers: {layers}", json.dumps(runs[layers]), flush=True)
    more = json.loads(config.read_bytes())["num_hidden_layers"] - 1
    return {key: one + (runs[3][key] - one) / 2 * more for key, one in runs[1].items()}


def main(
    work: Path,
    calib: Path = typer.Option(),  # noqa: B008
    text: Path | None = None,
    full_size: Path | None = None,
    repeats: int = 3,
    peer: bool = True,
    flags: str = typer.Option("", help="More options for phi-qnn export."),
) -> None:
    model = str(work / "checkpoint") if full_size else SMALL_MODEL
    if full_size and not Path(model).exists():
        write_random_checkpoint(str(full_size), Path(model))
    options = ["--calib", str(calib), *flags.split()]
    runs = [export_ours(model, work / "bundle", options) for _ in range(repeats)]
    ours = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
    ours |= score_ours(work / "bundle", text) if text else {}
    print("phi-qnn", json.dumps(ours), flush=True)
    if not peer:
        return
    if full_size:
        theirs = extrapolate_peer(full_size, work, calib)
    else:
        theirs = export_peer(model, work / "peer", calib)
        if text:
            theirs |= json.loads(
                subprocess.check_output([*PEER, "score", model, work / "peer", text])
            )
    print("peer", json.dumps(theirs))
    print("peer / phi-qnn", json.dumps({key: round(theirs[key] / ours[key], 2) for key in theirs}))


if __name__ == "__main__":
    typer.run(main)
