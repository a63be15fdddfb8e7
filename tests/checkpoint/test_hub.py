"""Against a hub of our own on the loopback interface."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest

COMMIT = "c" * 40


@pytest.fixture
def hub(tied_llama, tmp_path):
    """Serves org/model and org/gated, and runs the command line against them."""
    files = {path.name: path.read_bytes() for path in tied_llama.iterdir()} | {"pytorch_model.bin": b"never needed"}
    fetched = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, headers, status = urlsplit(self.path).path, {"X-Repo-Commit": COMMIT}, 200
            name = path.rpartition("/")[2]
            if "/org/model" not in path and "/org/gated" not in path:
                status, body, headers = 404, b"{}", {"X-Error-Code": "RepoNotFound"}
            elif "/tree/" in path:
                entries = [{"type": "file", "path": n, "size": len(c), "oid": "0" * 40} for n, c in files.items()]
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
            for header in (headers | {"Content-Length": str(len(body))}).items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    def finetune(*arguments, **variables):
        endpoint = f"http://127.0.0.1:{server.server_port}"
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache"), **variables}
        command = [sys.executable, "-m", "litlora", "finetune_lora", *arguments, "--train.max_steps=1"]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    finetune.fetched = fetched
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield finetune
        server.shutdown()


@pytest.mark.parametrize(("model", "message"), [("org/gated", "is gated. Accept"), ("org/absent", "neither a folder")])
def test_a_model_that_cannot_be_had_gets_one_paragraph(hub, model, message):
    done = hub(model)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and message in line


def test_bad_data_is_found_before_the_weights_are_downloaded(hub, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"prompt": "a", "completion": "b"}\n{"prompt": \n')
    assert hub("org/model", "--data", "bad.jsonl").returncode == 2
    assert "config.json" in hub.fetched and "model.safetensors" not in hub.fetched


def test_a_token_opens_a_gated_model_and_is_written_nowhere(hub, tmp_path):
    done = hub("org/gated", "--access_token", "hf_secret")
    assert done.returncode == 0, done.stderr
    assert "hf_secret" not in done.stdout + done.stderr and "pytorch_model.bin" not in hub.fetched
    assert not any(b"hf_secret" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    config = json.loads((tmp_path / "out/finetune/lora/final/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/gated", COMMIT)
    assert hub("org/gated", HF_HUB_OFFLINE="1").returncode == 0


def test_a_checkpoints_folder_is_filled_and_then_used_for_its_hub_id(hub, tmp_path):
    assert hub("checkpoints/org/model").returncode == 0
    assert (tmp_path / "checkpoints/org/model/model.safetensors").is_file()
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    assert hub("org/model", HF_HUB_OFFLINE="1").returncode == 0
