"""The files of a bundle that go to the phone."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from phi_qnn.configs.files import inside
from phi_qnn.errors import PhiQnnError, explained
from phi_qnn.export.bundle import Bundle
from phi_qnn.export.manifest import TOKENIZER
from phi_qnn.runner.device.id_tokenizer import IdTokenizer
from phi_qnn.runner.tokenizer_patch import write_patched_tokenizer
from phi_qnn.static_model.tokenizer import Tokenizer

ID_TOKENIZER = "id-tokenizer"
_RECORD = ".phi-qnn-staged"


def stage(bundle: Bundle, output: Path) -> list[Path]:
    """Write the programs and both tokenizers into `output`, and return the files."""
    programs, tokenizer = bundle.programs(), Tokenizer(bundle.tokenizer_folder())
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
            _clear_the_way(output, names := files_under(draft))
            for relative in names:
                (output / relative).parent.mkdir(exist_ok=True)
                (draft / relative).replace(output / relative)
    return [output / relative for relative in names]


def _clear_the_way(output: Path, names: list[str]) -> None:
    """Only what an earlier `stage` wrote is replaced or removed."""
    record = inside(output, _RECORD)
    earlier = set(record.read_text().splitlines()) if record.exists() else set()
    for name in names:
        if inside(output, name).exists() and name not in earlier:
            raise PhiQnnError(
                f"{output / name} is in the way, and `stage` did not write it. "
                "Stage into another folder."
            )
    for name in earlier - set(names):
        inside(output, name).unlink(missing_ok=True)
    record.write_text("\n".join(names))


def files_under(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())
