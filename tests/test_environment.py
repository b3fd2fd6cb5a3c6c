"""The hub, the platform and the importing program, and checkpoints that reach for them."""

import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import tiny

import phi_qnn
from phi_qnn import PhiQnnError

SHAPE = {"prefill_ar_len": 8, "max_seq_len": 64}


@pytest.fixture
def model(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "cache"


class Hub(BaseHTTPRequestHandler):
    """Lists a gated model's files, as the real hub does, but refuses to hand them out."""

    def do_GET(self):
        if "/unreachable" in self.path:
            return
        if "/gated" not in self.path:
            self._answer(404, {}, "RepoNotFound")
        elif "/tree/" in self.path:
            self._answer(200, [{"type": "file", "path": "config.json", "size": 2, "oid": "b" * 40}])
        elif self.path.startswith("/api/"):
            files = [{"rfilename": "config.json"}]
            self._answer(200, {"id": "someone/gated", "sha": "a" * 40, "siblings": files})
        else:
            self._answer(403, {}, "GatedRepo")

    do_HEAD = do_GET

    def _answer(self, status, body, error=""):
        self.send_response(status)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode() if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


def test_what_the_hub_refuses_gets_one_plain_line_each(tmp_path):
    script = (
        "import sys; from phi_qnn.cli.main import main\n"
        "for name in 'gated', 'absent', 'unreachable':\n"
        "    sys.argv[1:] = 'plan', f'someone/{name}'\n"
        "    try: main()\n"
        "    except SystemExit as stop: print(stop.code)"
    )
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = {
            "HF_HOME": str(tmp_path),
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
        }
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True
        )
        server.shutdown()
    assert result.stderr == ""
    gated, absent, unreachable = result.stdout.splitlines()
    assert "someone/gated is a gated model" in gated
    assert "no model named someone/absent" in absent
    assert "Cannot get someone/unreachable" in unreachable
    assert "network connection" in unreachable


def test_offline_a_model_that_is_not_cached_is_named(cli, cache):
    assert "Cannot get microsoft/Phi-4-mini-instruct" in cli("plan", "Phi-4-Mini").error


def test_the_caches_links_are_followed_to_blobs_that_models_share(checkpoint, cache):
    repository, commit = cache / "models--someone--tiny", "a" * 40
    snapshot = repository / "snapshots" / commit
    shutil.copytree(checkpoint, cache / "blobs" / "ab")
    for folder in (snapshot, repository / "blobs", repository / "refs"):
        folder.mkdir(parents=True)
    (repository / "refs" / "main").write_text(commit)
    for name in (file.name for file in checkpoint.iterdir()):
        (repository / "blobs" / name).symlink_to(f"../../blobs/ab/{name}")
        (snapshot / name).symlink_to(f"../../blobs/{name}")
    cached, local = (phi_qnn.load(name, "float", **SHAPE) for name in ("someone/tiny", checkpoint))
    assert cached.generate("Hi", 4).token_ids == local.generate("Hi", 4).token_ids


def test_an_unsupported_platform_is_named_before_any_work(cli, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    error = cli("export", checkpoint, "-o", tmp_path / "out").error
    assert "x86-64 Linux only, and this is aarch64" in error
    assert not list(tmp_path.iterdir())


def test_importing_the_package_changes_nothing(tmp_path):
    script = """
import logging, os, signal, sys, threading
import huggingface_hub, matplotlib, torch, transformers

def state():
    return [
        {**os.environ}, logging.root.level, logging.root.manager.disable, [*logging.root.handlers],
        [*map(signal.getsignal, (signal.SIGINT, signal.SIGTERM))], threading.active_count(),
        sys.getrecursionlimit(), [*sys.path], torch.get_num_threads(), torch.is_grad_enabled(),
        torch.get_rng_state().tolist(), sorted(os.listdir()),
    ]

before = state()
import phi_qnn, phi_qnn.cli.main
for name in phi_qnn.__all__:
    getattr(phi_qnn, name)
assert state() == before, [pair for pair in zip(before, state()) if pair[0] != pair[1]]
"""
    environment = {"HOME": str(tmp_path), "PATH": os.environ["PATH"]}
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True
    )
    assert (result.returncode, result.stdout, result.stderr) == (0, b"", b"")


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json"])
def test_a_link_out_of_a_checkpoint_is_refused(model, tmp_path, name):
    (model / name).symlink_to((model / name).rename(tmp_path / name))
    with pytest.raises(PhiQnnError, match=f"{name} is a link that leads outside"):
        phi_qnn.quantize_model(model, tmp_path / "out")


def test_a_tokenizer_config_cannot_name_a_file_elsewhere(model, tmp_path):
    path = model / "tokenizer_config.json"
    elsewhere = {"fast_tokenizer_files": ["../tokenizer.4.0.0.json"]}
    path.write_text(json.dumps(json.loads(path.read_text()) | elsewhere))
    with pytest.raises(PhiQnnError, match="outside"):
        phi_qnn.quantize_model(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ cycler.__init__.__globals__.os.mkdir(messages[0].content) }}", "unsafe"),
        ("{% include 'config.json' %}", "template failed"),
        ("{{ 'word ' * 2**20 }}", "over 4,194,304 characters"),
    ],
)
def test_a_chat_template_is_sandboxed(model, tmp_path, template, words):
    (model / "chat_template.jinja").write_text(template)
    with pytest.raises(PhiQnnError, match=words):
        phi_qnn.load(model, "float", **SHAPE).generate(str(tmp_path / "ran"), 1)
    assert not (tmp_path / "ran").exists()


def test_a_chat_template_saved_by_a_windows_editor(model, checkpoint):
    (model / "chat_template.jinja").write_text(tiny.CHAT_TEMPLATE + "\r\n", "utf-8-sig")
    edited, clean = (phi_qnn.load(name, "float", **SHAPE) for name in (model, checkpoint))
    assert edited.encode("Hi") == clean.encode("Hi")
