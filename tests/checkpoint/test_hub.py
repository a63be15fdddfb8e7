"""Against a hub of our own on the loopback interface."""

import hashlib
import io
import json
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from safetensors.torch import load_file

import litlora
from litlora.checkpoint.hub import Source
from tests import tiny

COMMIT = "c" * 40


@pytest.fixture
def hub(tied_llama, tmp_path):
    """Serves a few repositories under org/, and runs the command line against them."""
    small = {path.name: path.read_bytes() for path in tied_llama.glob("*.json")}
    small |= {"chat_template.jinja": b"From the hub. " + tiny.TEMPLATE.encode(), "README.md": b"never needed"}
    torch.save(load_file(tied_llama / "model.safetensors"), pickled := io.BytesIO())
    old = small | {"pytorch_model.bin": pickled.getvalue(), "training_args.bin": b"never needed"}
    both = old | {"model.safetensors": (tied_llama / "model.safetensors").read_bytes()}
    repositories = {
        "model": both,
        "gated": both,
        "old": old,
        "huge": both,
        "cut": both,
        "mamba": both | {"config.json": b'{"model_type": "mamba"}'},
    }
    fetched = []

    def size(path, name, content):
        return 10**18 if "/org/huge" in path and name == "model.safetensors" else len(content)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers, status = urlsplit(self.path).path, {"X-Repo-Commit": COMMIT}, 200
            name = path.rpartition("/")[2]
            files = repositories.get(re.search(r"/org/(\w+)|$", path)[1])
            if files is None:
                status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
            elif "/tree/" in path:
                entries = [
                    {"type": "file", "path": n, "size": size(path, n, c), "oid": "0" * 40} for n, c in files.items()
                ]
                body = json.dumps(entries).encode()
            elif path.startswith("/api/"):
                body = json.dumps({"id": "org/model", "sha": COMMIT, "siblings": [{"rfilename": n} for n in files]})
                body = body.encode()
            elif "/org/gated" in path and self.headers["Authorization"] != "Bearer hf_secret":
                status, body, headers = 401, b"{}", {"X-Error-Code": "GatedRepo"}
            else:
                body = files[name]
                headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
                fetched.append(name)
            self.send_response(status)
            for header in (headers | {"Content-Length": str(size(path, name, body))}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(b"" if "/org/cut" in path and name == "model.safetensors" else body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def finetune(*arguments, command=("finetune_lora", "--train.max_steps=1"), **variables):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-m", "litlora", *command, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    finetune.fetched = fetched
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield finetune
        server.shutdown()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "message"), [("org/gated", "is gated. Accept"), ("org/absent", "neither a folder")])
def test_a_model_that_cannot_be_had_gets_one_paragraph(hub, model, message):
    done = hub(model)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and message in line


@pytest.mark.slow
def test_bad_data_is_found_before_the_weights_are_downloaded(hub, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": \n')
    assert hub("org/model", "--data", "bad.jsonl").returncode == 2
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


@pytest.mark.slow
@pytest.mark.parametrize("command", ["finetune_lora", "download"])
def test_weights_that_the_disk_has_no_room_for_are_not_downloaded(hub, command, tmp_path):
    done = hub("org/huge", command=[command])
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and "take 1,000,000,000.0 GB, but the disk of" in line
    assert not [*tmp_path.rglob("*.incomplete"), *tmp_path.rglob("model.safetensors")]


@pytest.mark.slow
def test_a_download_that_is_cut_short_is_explained_and_leaves_no_weights(hub, tmp_path):
    done = hub("org/cut", command=["download"])
    assert done.returncode == 2 and "Traceback" not in done.stderr
    assert re.match("Error: Could not download org/cut: .* run the command again", done.stderr.splitlines()[-1])
    assert not list(tmp_path.rglob("model.safetensors"))


def test_any_failure_of_the_client_is_explained_without_the_signature_of_an_address(monkeypatch, tmp_path):
    logged, logger = [], logging.getLogger("huggingface_hub.file_download")

    def snapshot_download(*_, **__):
        logger.warning("Error while downloading from %s", "https://example.org/file?Signature=secret")
        raise RuntimeError("CAS service error for https://example.org/file?Signature=secret")  # As Xet raises them

    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot_download)
    monkeypatch.setattr(logger, "callHandlers", lambda record: logged.append(record.getMessage()))
    with pytest.raises(litlora.CheckpointError, match=r"org/model: CAS service error for https://example.org/file\. "):
        Source(tmp_path, "org/model").weight_files(None)
    assert set(logged) == {"Error while downloading from https://example.org/file"}


@pytest.mark.parametrize("model", ["org/model", "checkpoints/org/model"])
@pytest.mark.parametrize("has_another", [False, True])
def test_a_processors_template_is_fetched_where_there_is_no_other(model, has_another, tmp_path, monkeypatch):
    files = {"config.json": {"text_config": {}}, "chat_template.json": {"chat_template": tiny.TEMPLATE}}
    files["tokenizer_config.json"] = files["chat_template.json"] if has_another else {}

    def snapshot(repo_id, allow_patterns, local_dir=tmp_path / COMMIT, **_):
        local_dir.mkdir(parents=True, exist_ok=True)
        for name in files.keys() & allow_patterns:
            (local_dir / name).write_text(json.dumps(files[name]))
        return local_dir

    monkeypatch.setattr("litlora.checkpoint.hub._snapshot", snapshot)
    monkeypatch.chdir(tmp_path)
    assert (Source.locate(model).folder / "chat_template.json").exists() != has_another


@pytest.mark.slow
def test_a_token_opens_a_gated_model_and_is_written_nowhere(hub, tmp_path):
    done = hub("org/gated", "--access_token", "hf_secret")
    assert done.returncode == 0, done.stderr
    assert "hf_secret" not in done.stdout + done.stderr and "pytorch_model.bin" not in hub.fetched
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    config = json.loads((tmp_path / "out/finetune/lora/final/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/gated", COMMIT)
    assert hub("org/gated", HF_HUB_OFFLINE="1").returncode == 0


def test_a_checkpoints_folder_with_only_a_config_is_planned_without_the_hub(tied_llama, tmp_path, monkeypatch):
    def unreachable(*_, **__):
        raise OSError("no route")

    monkeypatch.setattr("litlora.checkpoint.hub._snapshot", unreachable)
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "checkpoints/org/model").mkdir(parents=True)
    shutil.copy(tied_llama / "config.json", folder)
    assert litlora.plan("org/model").predicted_peak_gib > 0
    shutil.copy(tied_llama / "tokenizer.json", folder)  # Without its settings, it would train with other prompts.
    with pytest.raises(litlora.CheckpointError, match="no route"):
        litlora.finetune_lora("org/model")


@pytest.mark.slow
def test_a_checkpoints_folder_is_filled_and_then_used_for_its_hub_id(hub, tmp_path):
    assert hub("checkpoints/org/model").returncode == 0
    assert (tmp_path / "checkpoints/org/model/model.safetensors").is_file()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert hub("org/model", HF_HUB_OFFLINE="1").returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "weights"),
    [
        (["org/model"], {"model.safetensors"}),
        (["--repo_id", "org/old", "--convert_checkpoint", "false"], {"pytorch_model.bin"}),
        (["org/model", "--tokenizer_only", "true"], set()),
    ],
)
def test_download_fetches_only_what_is_read(hub, arguments, weights, tmp_path):
    done = hub(*arguments, command=["download"])
    assert done.returncode == 0 and "No files matched" not in done.stderr, done.stderr
    small = {"config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}
    assert set(hub.fetched) == {path.name for path in tmp_path.glob("checkpoints/org/*/[!.]*")} == small | weights


@pytest.mark.slow
def test_download_refuses_an_architecture_before_its_weights(hub):
    done = hub("org/mamba", command=["download"])
    assert done.returncode == 2 and "'mamba'" in done.stderr and "model.safetensors" not in hub.fetched


@pytest.mark.slow
def test_a_folder_that_litgpt_filled_gets_its_chat_template_and_nothing_else(hub, tied_llama, tmp_path):
    folder = shutil.copytree(tied_llama, tmp_path / "checkpoints/org/model")
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    (folder / "model_config.yaml").write_text("name: model\n")
    tiny.edit_json(folder / "tokenizer_config.json", remove=["chat_template"])
    assert "the Alpaca style, as the model has no template" in hub("org/model", HF_HUB_OFFLINE="1").stdout
    assert hub("org/model", "--out_dir", "run").returncode == 0 and set(hub.fetched) == {"chat_template.jinja"}
    assert (tmp_path / "run/final/chat_template.jinja").read_text().startswith("From the hub.")
