"""Against a hub of our own on the loopback interface."""

import base64
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub
import pytest
import yaml

import litlora
from litlora.cli import main
from litlora.export.card import hub_id, public_recipe
from litlora.runs.folder import trained_folder
from tests import tiny

TOKEN = "hf_" + "s" * 34


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    """Holds one repository, org/model, once that is made."""
    state = SimpleNamespace(private=None, files={}, requests=0)

    def commit(lines):
        for line in map(json.loads, lines):
            if line["key"] == "file":
                state.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del state.files[line["value"]["path"]]
        return {"commitUrl": f"{endpoint}/org/model/commit/{'c' * 40}", "commitOid": "c" * 40}

    def respond(path, body):
        if path == "/api/repos/create":
            if state.private is None:
                request = json.loads(body)
                state.private = bool(request.get("private") or request.get("visibility") == "private")
            return {"url": f"{endpoint}/org/model"}
        if "/preupload/" in path:
            files = json.loads(body)["files"]
            return {"files": [{"path": f["path"], "uploadMode": "regular", "shouldIgnore": False} for f in files]}
        if "/commit/" in path:
            return commit(body.splitlines())
        siblings = [{"rfilename": name} for name in (".gitattributes", *state.files)]
        return {"id": "org/model", "private": state.private, "siblings": siblings}

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            state.requests += 1
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            allowed = self.headers["Authorization"] == f"Bearer {TOKEN}"
            reply = json.dumps(respond(self.path, body) if allowed else {}).encode()
            self.send_response(200 if allowed else 401)
            self.send_header("Content-Length", str(len(reply)))
            self.end_headers()
            self.wfile.write(reply)

        do_GET = do_POST

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
        assert huggingface_hub.HfApi().endpoint == endpoint
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        server.shutdown()


@pytest.fixture
def run(overfitted, tmp_path):
    return shutil.copytree(overfitted.out_dir, tmp_path / "run")


def test_a_run_goes_up_privately_without_its_data_paths_or_token(hub, run, tmp_path_factory, capsys):
    (run / "final/notes.txt").write_text("oak?")
    (run / "final/optimizer.safetensors").write_text("")
    assert main(["upload", str(run), "org/model", "--access_token", TOKEN, "--base_model_id", "org/base"]) == 0
    assert hub.private is True and TOKEN not in capsys.readouterr().out
    assert set(hub.files) == {
        *("README.md", "adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"),
        *("generation_config.json", "hyperparameters.yaml", "tokenizer.json", "tokenizer_config.json"),
    }
    assert hub.files["adapter_model.safetensors"] == (run / "final/adapter_model.safetensors").read_bytes()
    for secret in (TOKEN, "oak?", "data.jsonl", str(tmp_path_factory.getbasetemp())):
        assert not [name for name, content in hub.files.items() if secret.encode() in content]
    assert json.loads(hub.files["adapter_config.json"])["base_model_name_or_path"] == "org/base"
    card = huggingface_hub.ModelCard(hub.files["README.md"].decode())
    assert (card.data.base_model, card.data.library_name) == ("org/base", "peft")
    assert "| Optimizer steps | 100 |" in card.text and "| `optimizer.lr` | 0.01 |" in card.text


def test_what_was_uploaded_still_loads_and_its_recipe_still_runs(hub, run, tied_llama, tmp_path):
    litlora.upload(run, "org/model", access_token=TOKEN)
    for name, content in hub.files.items():
        (tmp_path / name).write_bytes(content)
    with pytest.raises(litlora.CheckpointError, match="does not name its base model"):
        litlora.load(tmp_path)
    assert litlora.load(tmp_path, base_model=tied_llama, accelerator="cpu").generate("ash?") == "grey"
    recipe = yaml.safe_load(hub.files["hyperparameters.yaml"])
    assert recipe["lora_head"] and recipe["precision"] == "32-true" and "checkpoint_dir" not in recipe
    assert main(["plan", str(tied_llama), "--config", str(tmp_path / "hyperparameters.yaml")]) == 0


def test_a_repository_that_exists_is_neither_exposed_nor_overwritten_by_accident(hub, run):
    hub.private = False
    with pytest.raises(litlora.OptionError, match="exists and is public"):
        litlora.upload(run, "org/model", access_token=TOKEN, overwrite=True)
    assert not hub.files
    litlora.upload(run, "org/model", access_token=TOKEN, private=False)
    merged = litlora.merge_lora(run, check=False).out_dir
    with pytest.raises(litlora.OptionError, match="has files already"):
        litlora.upload(merged, "org/model", access_token=TOKEN, private=False)
    hub.files["notes.md"] = b"mine"
    litlora.upload(merged, "org/model", access_token=TOKEN, private=False, overwrite=True)
    assert set(hub.files) == {"notes.md", *(path.name for path in merged.iterdir())}


def test_a_gguf_adapter_and_a_fully_trained_model_go_up_without_paths(hub, small_run, tmp_path):
    full_run = {name: value for name, value in small_run.items() if name != "lora_r"}
    adapter = litlora.finetune_lora(**small_run, out_dir=tmp_path / "lora").adapter_dir
    folders = {
        "adapter.gguf": litlora.export_gguf(adapter),
        "model.safetensors": litlora.finetune_full(**full_run, out_dir=tmp_path / "full").out_dir,
    }
    for weights, folder in folders.items():
        litlora.upload(folder, "org/model", access_token=TOKEN, overwrite=True)
        assert folders.keys() & hub.files.keys() == {weights}
        assert not any(str(tmp_path.parent).encode() in content for content in hub.files.values())
    assert b"all trained" in hub.files["README.md"] and b"method: full" in hub.files["hyperparameters.yaml"]


def test_among_several_runs_it_chooses_none(hub, run, small_run, capsys):
    second = litlora.finetune_lora(**small_run, out_dir=run).adapter_dir
    with pytest.raises(litlora.CheckpointError, match=r"several runs.*run-2/final \(.* on train.jsonl.*run/final"):
        litlora.upload(run, "org/model", access_token=TOKEN)
    assert hub.requests == 0
    litlora.upload(second.parent, "org/model", access_token=TOKEN)
    assert hub.files["adapter_model.safetensors"] == (second / "adapter_model.safetensors").read_bytes()
    assert f"From {second}, for the private" in capsys.readouterr().out


def test_a_dry_run_sends_nothing(hub, run, capsys):
    assert main(["upload", str(run), "org/model", "--dry_run"]) == 0
    assert "adapter_model.safetensors" in capsys.readouterr().out and hub.requests == 0


@pytest.mark.parametrize("line", ["base_model: /srv/models/llama", "Trained on `/home/me/chats.jsonl`", TOKEN])
def test_a_card_with_a_path_or_a_token_is_refused(hub, run, line):
    (run / "final/README.md").write_text(f"See https://example.org/home/page\n{line}\n")
    with pytest.raises(litlora.CheckpointError, match=r"README\.md:2 holds a path"):
        litlora.upload(run, "org/model", access_token=TOKEN)
    assert hub.requests == 0


def test_bad_input_gets_a_remedy(hub, run, tmp_path):
    with pytest.raises(litlora.OptionError, match="hf auth login"):
        litlora.upload(run, "org/model", access_token="hf_wrong")
    with pytest.raises(litlora.OptionError, match="not a hub id"):
        litlora.upload(run, "org/my model", access_token=TOKEN)
    with pytest.raises(litlora.CheckpointError, match="holds no model"):
        litlora.upload(tmp_path, "org/model", access_token=TOKEN)


def test_a_base_model_is_named_by_its_hub_id_or_not_at_all():
    cached = "/home/me/.cache/huggingface/hub/models--org--name/snapshots/abc"
    assert {hub_id(name) for name in ("org/name", "/home/me/checkpoints/org/name", cached)} == {"org/name"}
    assert (hub_id(tiny.SMOLLM2), hub_id("/home/me/name"), hub_id(None)) == (tiny.SMOLLM2, None, None)


def test_a_model_that_was_trained_into_checkpoints_is_not_the_hubs(tmp_path):
    (folder := tmp_path / "checkpoints" / "mine" / "final").mkdir(parents=True)
    (folder / "hyperparameters.yaml").touch()
    assert hub_id(str(folder)) is None


def test_the_recipe_keeps_what_gives_its_numbers_their_meaning_and_its_texts_are_shown(run, tmp_path, capsys):
    path = shutil.copytree(trained_folder(run), tmp_path / "adapter") / "hyperparameters.yaml"
    recipe = {"lora_mlp": True, "lora_target_modules": "q_proj", "optimizer": {"name": "spectral", "lr": 0.08}}
    recipe |= {"train": {"lr_schedule": "linear"}, "data": {"system_prompt": "Sort"}}
    path.write_text(yaml.safe_dump(recipe | {"log": {"labels": "private"}}))
    assert public_recipe(path.parent) == recipe
    litlora.upload(path.parent, "me/sorter", dry_run=True)
    out = capsys.readouterr().out
    assert "data.system_prompt: 'Sort'" in out and "Send `system_prompt`" in out
    assert "spectral" in out and "lora_mlp" not in out
