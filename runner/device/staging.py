"""The files of a bundle that go to the phone."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.manifest import MANIFEST, TOKENIZER, Manifest, ProgramRecord
from phi_qnn.runner.device.id_tokenizer import IdTokenizer
from phi_qnn.runner.tokenizer_patch import write_patched_tokenizer
from phi_qnn.static_model.tokenizer import Tokenizer

ID_TOKENIZER = "id-tokenizer"


def compiled(manifest: Manifest) -> ProgramRecord:
    if manifest.program is None:
        raise PhiQnnError(
            "This bundle is quantized but not compiled, so it has nothing for a phone. "
            "Run `phi-qnn export` on it first."
        )
    return manifest.program


def stage(bundle: Bundle, output: Path) -> list[Path]:
    """Write the programs and both tokenizers into `output`, and return the files."""
    programs, tokenizer = bundle.programs(), Tokenizer(bundle.tokenizer_folder())
    # A bundle and a checkpoint keep their original tokenizers under the names written here.
    originals = (MANIFEST, f"{TOKENIZER}/config.json")
    if any((output / name).exists() for name in originals):
        raise PhiQnnError(f"{output} holds a model's own files. Stage into another folder.")
    with explained(f"Cannot write to {output}", "Choose another folder, or free space.", OSError):
        output.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=output, prefix=".staging") as name:
            draft = Path(name)
            if tokenizer.exists:
                write_patched_tokenizer(tokenizer, draft / TOKENIZER)
            vocab_size = bundle.manifest.architecture.vocab_size
            IdTokenizer.standing_in_for(tokenizer, vocab_size).write(draft / ID_TOKENIZER)
            for program in programs:
                shutil.copyfile(program, draft / program.name)
            for relative in (names := files_under(draft)):
                (output / relative).parent.mkdir(exist_ok=True)
                (draft / relative).replace(output / relative)
    return [output / relative for relative in names]


def files_under(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
