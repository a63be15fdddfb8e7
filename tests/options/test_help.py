import re
import shlex
import subprocess
import sys

import pytest

from litlora.cli import COMMANDS, main
from litlora.options.parser import check_options, option_types, parse_options
from litlora.options.run import FinetuneOptions, applies


@pytest.fixture
def help_of(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")

    def printed(line):
        with pytest.raises(SystemExit, match="0"):
            main(line.split())
        text = capsys.readouterr().out
        assert max(map(len, text.splitlines())) <= 100
        return text

    return printed


def test_the_programs_help_lists_every_command(help_of):
    assert set(COMMANDS) <= set(help_of("--help").split())


@pytest.mark.parametrize("name", COMMANDS)
def test_the_short_help_names_every_option_and_the_full_one_explains_it(name, help_of):
    command, short, full = COMMANDS[name], help_of(f"{name} --help"), help_of(f"{name} --help all")
    flags = {f"--{o}" for o in option_types(command.options) if not command.method or applies(o, command.method)}
    assert len(short.splitlines()) <= 60 and short.index("Examples:") < short.index("ptions:")
    assert flags <= set(short.split())
    assert flags <= set(re.findall(r"^  (?:\S+, )?(--\S+) ", full, re.MULTILINE))
    assert not re.search(r"Union|Literal|Optional|None\b", full)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_are_valid(name, help_of):
    command = COMMANDS[name]
    examples = re.findall(rf"^  litlora {name}(.*)", help_of(f"{name} -h"), re.MULTILINE)
    assert examples
    for example in examples:
        flags = command.parse(shlex.split(example))
        if command.options is FinetuneOptions:
            own = {flag.name for flag in command.extra_flags}
            options = {key: value for key, value in flags.items() if key not in own}
            parse_options(None, flags.get("config"), options, command.method)
        else:
            check_options(command.options, flags)


def test_each_method_shows_its_own_options_and_defaults(help_of):
    lora, full = (" ".join(help_of(f"finetune_{method} --help all").split()) for method in ("lora", "full"))
    assert "--lora_r INT The LoRA rank." in lora and "--devices INT|auto" in lora and "--random_weights" not in lora
    assert "--lora_r" not in full and "Default: out/finetune/full." in full and "Default: 2e-05." in full


def test_no_help_imports_torch():
    script = (
        "import contextlib, sys, litlora.cli as cli\n"
        "for words in ([], *([name] for name in cli.COMMANDS)):\n"
        "    with contextlib.suppress(SystemExit): cli.main([*words, '--help', 'all'])\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
