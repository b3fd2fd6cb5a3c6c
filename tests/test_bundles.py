"""What an output folder keeps, what it reuses, and which bundles are refused."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import tiny

import phi_qnn
from phi_qnn import PhiQnnError
from phi_qnn.export.manifest import digest_of

FORMAT_1 = Path(__file__).parent / "fixtures" / "bundle-format-1"
FORMAT_1_ANSWER = json.loads(FORMAT_1.with_suffix(".json").read_text())
QUICK = {"prefill_ar_len": 8, "max_seq_len": 64, "calib_tokens": 64}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FORMAT_1, tmp_path / "moved to Zoë's folder")


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "modèle 1")


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def forge_manifest(folder, change):
    """With a checksum that fits, as anyone can."""
    values = json.loads((folder / "manifest.json").read_text())
    del values["checksum"]
    change(values)
    (folder / "manifest.json").write_text(json.dumps(values | {"checksum": digest_of(values)}))


def test_format_1_opens_whole_and_gives_its_tokens(folder):
    bundle = phi_qnn.Bundle.open(folder)
    assert bundle.manifest.format_version == 1
    assert {*map(bundle.file, bundle.manifest.files), folder / "manifest.json"} == {
        folder / name for name in contents(folder)
    }
    assert bundle.programs() == [folder / "model.pte"]
    expected = FORMAT_1_ANSWER["token_ids"]
    result = phi_qnn.load(folder).generate(FORMAT_1_ANSWER["prompt"], len(expected))
    assert result.token_ids == expected


def test_format_1_runs_quietly_on_the_emulator_with_bundle_and_home_read_only(folder, tmp_path):
    home, temporary = tmp_path / "home", tmp_path / "temporary"
    temporary.mkdir()
    home.mkdir(0o555)
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)
    # Permissions bind root only once it gives this up.
    as_a_user = ["setpriv", "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TMPDIR": str(temporary)}
    expected = FORMAT_1_ANSWER["token_ids"]
    command = [*as_a_user, Path(sys.executable).with_name("phi-qnn"), "run", folder, "--json"]
    command += ["--on", "Emulator", "--prompt", FORMAT_1_ANSWER["prompt"]]
    command += ["--max-new-tokens", str(len(expected))]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout)["token_ids"] == expected
    assert [line.split()[0] for line in result.stderr.splitlines()] == ["Compiling"]
    assert contents(folder) == contents(FORMAT_1)
    assert not list(temporary.glob("phi-qnn*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate(path):
    os.truncate(path, path.stat().st_size // 2)


@pytest.mark.parametrize("damage", [flip_a_bit, truncate, Path.unlink], ids=lambda f: f.__name__)
@pytest.mark.parametrize(
    "name", ["manifest.json", "model.pte", "weights/head.safetensors", "tokenizer/tokenizer.json"]
)
def test_a_damaged_file_is_named(folder, name, damage):
    damage(folder / name)
    with pytest.raises(PhiQnnError, match=name):
        phi_qnn.load(folder).generate("Hi", 1)
        phi_qnn.Bundle.open(folder).programs()


def test_a_tokenizer_file_that_the_manifest_lacks_is_refused(folder):
    (folder / "tokenizer" / "added_tokens.json").write_text('{"Hi": 5}')
    with pytest.raises(PhiQnnError, match=r"added_tokens\.json is not in its manifest"):
        phi_qnn.load(folder)


FORGERIES = {
    "newer": (lambda values: values.update(format_version=2, more=1), "version 2.*Upgrade"),
    "file above": (lambda v: v["files"].update({"../a": v["files"]["model.pte"]}), r"\.\./a"),
    "absolute file": (lambda v: v["files"].update({"/a": v["files"]["model.pte"]}), "/a"),
    "part above": (lambda values: values["program"].update(shards=[["../../a"]]), "shards"),
    "no program": (lambda values: values["files"].pop("model.pte"), "model.pte is not in"),
}


@pytest.mark.parametrize(("change", "words"), FORGERIES.values(), ids=FORGERIES)
def test_a_manifest_is_not_trusted_for_its_checksum(folder, change, words):
    forge_manifest(folder, change)
    with pytest.raises(PhiQnnError, match=words):
        phi_qnn.Bundle.open(folder).programs()


@pytest.mark.parametrize("name", ["model.pte", ".phi-qnn", ".phi-qnn/logs/assemble.log"])
def test_a_link_out_of_a_bundle_is_not_followed(folder, tmp_path, name):
    outside = shutil.copy(folder / "model.pte", tmp_path / "outside")
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    (folder / name).unlink(missing_ok=True)
    (folder / name).symlink_to(outside)
    with pytest.raises(PhiQnnError, match="is a link"):
        phi_qnn.load(folder, on="emulator")
    assert outside.read_bytes() == (FORMAT_1 / "model.pte").read_bytes()


@pytest.mark.parametrize("name", ["manifest.json", "tokenizer/config.json", "weights", "model.pte"])
def test_a_users_file_in_the_way_stops_the_export(checkpoint, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(PhiQnnError, match=name):
        phi_qnn.export_model(checkpoint, tmp_path, **QUICK)
    assert contents(tmp_path) == {Path(name): b'{"mine": 1}'}


def test_users_files_stay_when_a_bundle_is_replaced(checkpoint, folder):
    mine = [folder / name for name in ("notes.txt", "weights/mine.bin", "model-long.pte")]
    for path in mine:
        path.write_text("mine")
    phi_qnn.quantize_model(checkpoint, folder, **QUICK)
    assert not (folder / "model.pte").exists()
    assert [path.read_text() for path in mine] == ["mine"] * 3


def test_changed_input_gives_what_a_new_folder_gets(model, tmp_path):
    recipe, text = tmp_path / "ma recette é.yaml", tmp_path / "mon texte é.txt"
    recipe.write_text("weights: {bits: 8}")
    text.write_text("One two three. " * 9)
    changes = [
        lambda: None,
        lambda: tiny.write_checkpoint(model, seed=1, partial_rotary_factor=0.75),
        lambda: tiny.edit_config(model, rope_theta=99.0),
        lambda: recipe.write_text("weights: {bits: 4}"),
        lambda: text.write_text("Six ten seven! " * 9),
    ]
    seen = []
    for step, change in enumerate(changes):
        change()
        # The second is the checkpoint's own folder, which must not be taken for a bundle.
        for output in (tmp_path / f"new é {step}", model):
            phi_qnn.quantize_model(model, output, ptq=recipe, calib=text, **QUICK)
        assert contents(model / "weights") == contents(tmp_path / f"new é {step}" / "weights")
        assert contents(model / "weights") not in seen
        seen.append(contents(model / "weights"))


def test_another_chip_and_shape_reuse_the_weights(cli, checkpoint, bundle, tmp_path):
    output = shutil.copytree(bundle, tmp_path / "out")
    outcome = cli("export", checkpoint, "-o", output, "--soc", "sm8650", "--model-mode", "KV")
    assert "for SM8650" in outcome.stdout
    assert "Compiling" in outcome.stderr
    assert "Quantizing" not in outcome.stderr
    assert contents(output / "weights") == contents(bundle / "weights")
