import pytest

from litlora.chat_format.messages import read_messages, read_tools
from litlora.chat_format.template import ChatTemplate
from litlora.chat_format.tool_calls import find_calls, is_match
from tests.data.stand_ins import shared

CALL = '<tool_call>\n{"name": "fly", "arguments": {"to": "Oslo", "height": 2, "fast": true}}\n</tool_call>'


@pytest.mark.parametrize(
    ("answer", "matches"),
    [
        ('Sure. {"parameters":{"fast":true,"height":2.0,"to":"Oslo"},"name":"fly"}', True),
        ('[TOOL_CALLS]fly[ARGS]{"to": "Oslo", "height": 2, "fast": true}', True),
        (f"<think>{CALL.replace('fly', 'walk')}</think>{CALL}", True),
        (CALL.replace("true", "1"), False),
        (CALL.replace("Oslo", "oslo"), False),
        (CALL.replace("fly", "walk"), False),
        (CALL + CALL, False),
        (CALL[:-20], False),
    ],
)
def test_calls_are_compared_by_name_and_arguments(answer, matches):
    assert is_match(answer, CALL) == matches


def test_other_answers_are_compared_as_text():
    assert is_match(" a b\n", "a b") and not is_match("a  b", "a b")
    assert not is_match('{"name": "Bo", "age": 3}', '{"name": "Bo", "age": 4}')


@pytest.mark.parametrize("name", ["gptoss", "llama3_1", "mistral_7b_v0_3", "qwen2_5", "qwen3", "qwen3_5_think"])
def test_the_calls_that_real_templates_write_are_found(name):
    template = ChatTemplate(shared(f"templates/{name}.jinja").read_text(), {"bos_token": "<s>", "eos_token": "</s>"})
    arguments = {"to": "Oslo {N}", "height": 2, "via": ["a"]}
    turns = [
        {"role": "user", "content": "Upward"},
        {"role": "assistant", "tool_calls": [{"name": "fly", "arguments": arguments}]},
    ]
    tools = read_tools([{"name": "fly", "description": "Flies", "parameters": {"type": "object", "properties": {}}}])
    text = template.render(read_messages(turns), tools, add_generation_prompt=False)
    assert find_calls(text.rpartition("Upward")[2]) == [("fly", arguments)]
