import json

import litlora
from litlora.cli import main

ROWS = [
    {"prompt": "One", "completion": "1"},
    {"prompt": "Two", "completion": ""},
    {"prompt": "One", "completion": "1"},
    {"prompt": "Three", "completion": "3"},
]


def test_the_json_form_has_every_row_before_the_split(tied_llama, tmp_path, capsys):
    (path := tmp_path / "rows.json").write_text(json.dumps(ROWS))
    flags = ["--data", str(path), "--data.val_split_fraction", "0.3", "--json", "true"]
    assert main(["inspect_data", str(tied_llama), *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["rows"] == 4
    assert [sample["row"] for sample in report["samples"]] == [1, 3, 4]
    text = "<|start|>user\nThree<|end|><|start|>assistant\n3<|end|>"
    assert report["samples"][2] == {"row": 4, "text": text, "trained": ["3<|end|>"]}
    assert report["skipped"] == [{"row": 2, "reason": "no answer to train on"}]
    assert (report["duplicates"], report["held_out"], report["trained_tokens"]) == ([[1, 3]], [4], 6)


def test_the_overview(tied_llama, tmp_path, capsys):
    (path := tmp_path / "val.json").write_text(json.dumps(ROWS[3:]))
    report = litlora.inspect_data(tied_llama, data=ROWS, **{"data.val_path": path})
    shown = capsys.readouterr().out
    assert report["validation"]["rows"] == 1
    assert repr(report).startswith("<inspect_data report on 4 rows") and "Three" not in repr(report)
    assert "assistant\n[[3<|end|>]]" in shown
    assert "Training: 3 rows, 3 examples, 71 tokens, 6 of them trained" in shown
    assert [line.split()[-1] for line in shown.splitlines() if " | " in line] == ["2", "0", "1"]
    for finding in ("Skipped: 1 (row 2)", "earlier row: 1 (row 3)", "also trained on: 1 (row 1)"):
        assert finding in shown


def test_only_trained_tokens_are_coloured_and_the_text_stays_text(tied_llama, capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    litlora.inspect_data(tied_llama, data=[{"q": "[red]a[/red] :smile:", "a": "\x1b[2Jb", "\x1b]0;x": 1}])
    shown = capsys.readouterr().out
    assert "[red]a[/red] :smile:<|end|><|start|>assistant\n\x1b[32m[[\\x1b[2Jb<|end|>]]\x1b[0m" in shown
    assert "\x1b]" not in shown
