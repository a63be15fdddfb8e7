import pytest

from litlora.chat_format.messages import read_messages, read_tools
from litlora.chat_format.replies import ReplyParser
from litlora.chat_format.template import ChatTemplate, style_source
from tests.data.stand_ins import shared

TOOLS = read_tools(
    [{"name": "fly", "description": "", "parameters": {"properties": {"code": {"type": "string", "description": ""}}}}]
)
ARGUMENTS = {"code": "007", "to": "Oslo, {N}: é", "height": 2.5, "via": ["a", 1], "how": {"fast": True, "seat": None}}
TEMPLATES = "plain gemma4_v5 gptoss llama3_1 mistral_7b_v0_3 olmo3_instruct qwen2_5 qwen3 qwen3_5_think"
NEWER = "deepseekv3_v6 glm4_7 lfm2_2_5_v5 lfm3_v2 mistral_medium_3_5_v2 muse_glimmer_v2 nemotron_3_nano qwen3_8_v2"
HERMES = '<tool_call>\n{"name": "fly", "arguments": {}}\n</tool_call>'
FLY = ("fly", {})
HEADER = "<|start|>assistant"
ENDS = ("<|im_end|>", "<|eot_id|>", "<|eot|>", "<|call|>", "<|tool_response>", "</s>", "<\uff5cend▁")


def parsed(text, prompt_end="", tools=TOOLS, template=""):
    """Reasoning, content and calls, which must be the same however the text is cut."""
    results = []
    for size in (1, 3, len(text) + 1):
        parser = ReplyParser(template, prompt_end, tools)
        pieces = [piece for start in range(0, len(text), size) for piece in parser.add(text[start : start + size])]
        pieces += parser.add("", final=True)
        texts = ("".join(said for kind, said in pieces if kind == own) for own in ("reasoning_content", "content"))
        results.append((*texts, parser.calls))
    assert results[0] == results[1] == results[2]
    return results[0]


@pytest.mark.parametrize(
    ("prompt_end", "text", "expected"),
    [
        ("", " a <b> <think> \n", ("", " a <b> <think> \n", [])),
        ("", "<think>\nwhy\n</think>\n\nAns", ("why", "Ans", [])),
        ("", f"<think>{HERMES}</think>\nOn it.\n{HERMES}\n{HERMES}\nDone", (HERMES, "On it.\nDone", [FLY, FLY])),
        ("<think>\n", "why\n</think>\n\nAns", ("why", "Ans", [])),
        ("<think>", "cut sho", ("cut sho", "", [])),
        ("<think>\n\n</think>\n\n", "Ans", ("", "Ans", [])),
        ("", "[THINK]why[/THINK][TOOL_CALLS]fly[ARGS]{}", ("why", "", [FLY])),
        ("", "<|channel>thought\nwhy\n<channel|>Ans", ("why", "Ans", [])),
        ("<|channel>thought\n", "why<channel|><|tool_call>call:fly{}<tool_call|>Ans", ("why", "Ans", [FLY])),
        (HEADER, f"<|channel|>analysis<|message|>why<|end|>{HEADER}<|channel|>final<|message|>Ans", ("why", "Ans", [])),
        (HEADER, "<|channel|>commentary to=functions.fly <|constrain|>json<|message|>{}", ("", "", [FLY])),
        (HEADER, f" to=self<|message|>why<|eom|>{HEADER} to=user<|message|>Ans", ("why", "Ans", [])),
        (HEADER, "<|channel|>anal", ("", "", [])),
        ("", '{"name": "Bo", "age": 3}', ("", '{"name": "Bo", "age": 3}', [])),
        ("", f"Go.\n{HERMES[:25]}", ("", f"Go.\n{HERMES[:25]}", [])),
        (
            "",
            "<function_calls>fly(to=exit())</function_calls>",
            ("", "<function_calls>fly(to=exit())</function_calls>", []),
        ),
        ("", "Reasoning:\nwhy", ("", "Reasoning:\nwhy", [])),
    ],
)
def test_a_reply_is_split(prompt_end, text, expected):
    assert parsed(text, prompt_end) == expected


def test_calls_need_tools_and_plain_reasoning_needs_its_template():
    assert parsed(HERMES, tools=None) == ("", HERMES, [])
    assert parsed("Reasoning:\nwhy\n\nAnswer:\nAns", template=style_source("plain")) == ("why", "Ans", [])


def test_text_is_given_out_at_once():
    parser = ReplyParser("", "<think>", TOOLS)
    assert parser.add("why") == [("reasoning_content", "why")]
    assert parser.add("</think>Ans <to") == [("content", "Ans")]


@pytest.mark.parametrize("name", [*TEMPLATES.split(), *(f"newer/{name}" for name in NEWER.split())])
def test_what_real_templates_write_is_parsed(name):
    source = style_source(name) if name == "plain" else shared(f"templates/{name}.jinja").read_text(encoding="utf-8")
    template = ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"})
    calls = [("fly", ARGUMENTS), ("land", {})][: 1 if name in ("gptoss", "llama3_1") else 2]
    turns = [
        {"role": "user", "content": "Upward"},
        {
            "role": "assistant",
            "reasoning_content": "why",
            "tool_calls": [{"name": n, "arguments": a} for n, a in calls],
        },
    ]
    prompt, text = (
        template.render(read_messages(turns[:count]), TOOLS, add_generation_prompt=count == 1).rpartition("Upward")[2]
        for count in (1, 2)
    )
    assert text.startswith(prompt)
    reply = text.removeprefix(prompt)
    for end in ENDS:
        reply = reply.partition(end)[0]
    assert parsed(reply, prompt, template=source) == ("why" if "why" in reply else "", "", calls)
