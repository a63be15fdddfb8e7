import inspect

import jedi
import pytest

import litlora
from litlora.cli import COMMANDS
from litlora.options.parser import option_types


@pytest.mark.parametrize("name", COMMANDS)
def test_a_commands_signature_lists_its_options(name):
    options = {option.partition(".")[0] for option in option_types(COMMANDS[name].options)}
    assert options <= inspect.signature(getattr(litlora, name)).parameters.keys()


@pytest.mark.slow
def test_a_notebook_completes_them():
    found = jedi.Interpreter("finetune_lora(lora_d", [{"finetune_lora": litlora.finetune_lora}]).complete()
    assert {completion.name for completion in found} == {"lora_dropout=", "lora_dora="}
