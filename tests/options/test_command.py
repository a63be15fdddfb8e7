import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import pytest

from litlora import OptionError
from litlora.options.command import check_options, parse_flags


@dataclass(frozen=True)
class Group:
    size: int = 1
    variables: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Example:
    model: str
    """Where the model is."""
    prompt: str | list[dict[str, Any]] | None = None
    files: str | list[str] | None = None
    heat: float = 0.0
    """How wild the answers are."""
    json: bool = False
    mode: Literal["a", "b"] = "a"
    group: Group = field(default_factory=Group)
    access_token: str | None = None


def from_flags(*arguments):
    return check_options(Example, parse_flags(Example, "example", "An example.", list(arguments)))


def test_flags_and_arguments_give_the_same_options():
    wanted = Example("m", files=["a", "b"], heat=1.0, json=True, group=Group(3, {"x": 1}))
    assert wanted == from_flags(
        "--json", "m", "--heat=1", "--group.size", "3", "--group.variables.x", "1", "--files", "[a,b]"
    )
    given = {"model": Path("m"), "files": (Path("a"), "b"), "heat": 1, "json": True}
    assert wanted == check_options(Example, given | {"group": {"size": 3, "variables": {"x": 1}}})
    assert from_flags("m", "--json", "false") == Example("m")


@pytest.mark.parametrize("text", ["null", "12", "#1", "[1, 2]", "a: b", "-5", "--no flag", "", "x\ny=1", "'q'"])
def test_text_stays_text(text):
    assert from_flags("123", "--prompt", text) == from_flags("123", f"--prompt={text}") == Example("123", text)
    messages = [{"role": "user", "content": text}]
    assert check_options(Example, {"model": "m", "prompt": messages}).prompt == messages


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("haet", "1", "Unknown option 'haet'. Did you mean 'heat'"),
        ("size", "1", "Did you mean 'group.size'"),
        ("heat", "hot", "heat.*hot"),
        ("heat", None, "heat has no value"),
        ("mode", "c", "mode"),
    ],
)
def test_bad_options_are_refused_either_way(name, value, message):
    with pytest.raises(OptionError, match=message):
        from_flags("m", f"--{name}", *([value] if value else []))
    with pytest.raises(OptionError, match=message):
        check_options(Example, {"model": "m", name: value})


def test_the_model_is_required_and_a_token_is_never_quoted():
    with pytest.raises(OptionError, match="model"):
        from_flags()
    with pytest.raises(OptionError, match=r"^access_token must be a string.$"):
        check_options(Example, {"model": "m", "access_token": ["hf_secret"]})


def test_help_quotes_the_fields_text(capsys):
    with pytest.raises(SystemExit):
        from_flags("--help")
    shown = capsys.readouterr().out
    assert "Where the model is." in shown and "How wild the answers are." in shown


def test_no_help_imports_torch():
    script = (
        "import contextlib, sys, litlora.cli as cli\n"
        "for words in ([], *([name] for name in cli.COMMANDS)):\n"
        "    with contextlib.suppress(SystemExit): cli.main([*words, '--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
