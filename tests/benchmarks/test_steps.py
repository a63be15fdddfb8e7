import sys
from pathlib import Path

import pytest

from benchmarks.__main__ import main
from benchmarks.steps import GPT2, Case, Outcome, Runs

ROOT = Path(__file__).parents[2]


def test_the_manual_shows_the_stored_runs_and_none_is_missing(monkeypatch, capsys):
    results = ROOT / "benchmarks" / "steps_runs.jsonl"
    monkeypatch.setattr(sys, "argv", ["benchmarks", "steps", "no-data", "--results", str(results), "--only_tables"])
    main()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) > 20
    assert not [line for line in lines if "not run" in line]
    assert set(lines) <= set((ROOT / "tutorials" / "optimizer.md").read_text(encoding="utf-8").splitlines())


@pytest.mark.parametrize(
    ("peer_loss", "expected"),
    [(0.9, "under 1.0x (0.5x)"), (2.0, "2.0x (1.0x)"), (2.5, "2.8x (1.4x)"), (9.0, "over 8.0x (4.0x)")],
)
def test_a_gain_is_interpolated_between_two_runs_or_given_as_a_bound(peer_loss, expected, monkeypatch, tmp_path):
    losses = {16: 1.0, 8: 2.0, 4: 3.0, 2: 4.0}
    monkeypatch.setattr(Runs, "outcome", lambda _, options, steps=16: Outcome(losses[steps], 2.0 * steps, 0.1))
    runs = Runs(Case(GPT2, "e2e", 16, 1e-3), 0, tmp_path, tmp_path / "runs.jsonl")
    assert str(runs.gain(Outcome(peer_loss, 16.0, 1e-3))) == expected
