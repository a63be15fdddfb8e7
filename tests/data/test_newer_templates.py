"""The newer families' templates with no options, against what each model is known to write."""

from typing import NamedTuple

import pytest
from transformers import AutoTokenizer

from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.inspect import describe
from tests.data.stand_ins import prepared, shared, write_tokenizer


class Model(NamedTuple):
    eos: str
    special: str
    plain: str  # What it writes after its prompt, without reasoning and with it
    reasoned: str
    call_end: str
    switch: str = ""  # What a prompt holds only for reasoning


GEMMA = Model(
    "<eos>",
    "<|turn> <turn|> <tool_call|> <|tool_response> <|channel> <channel|> <|think|>",
    "Yes<turn|>",
    "<|channel>thought\nSo\n<channel|>Yes<turn|>",
    "<|tool_response>",
    "<|think|>",
)
QWEN = Model("<|im_end|>", "<|im_start|>", "\n</think>\n\nYes<|im_end|>", "So\n</think>\n\nYes<|im_end|>", "<|im_end|>")
LFM = QWEN._replace(plain="</think>Yes<|im_end|>", reasoned="So</think>Yes<|im_end|>")
MODELS = {
    "gemma4_v5": GEMMA,
    "newer/gemma4_v10": GEMMA,
    "newer/qwen3_5_nothink": QWEN._replace(plain="Yes<|im_end|>"),
    "newer/qwen3_8_v2": QWEN,
    "newer/lfm2_2_5_v5": LFM,
    "newer/lfm3_v2": LFM,
    "newer/mistral_medium_3_5_v2": Model(
        "</s>", "[INST] [/INST] [THINK] [/THINK]", "Yes</s>", "[THINK]So[/THINK]Yes</s>", "</s>", '"high"'
    ),
    "newer/muse_glimmer_v2": Model(
        "<|end_of_text|>",
        "<|start|> <|message|> <|eom|> <|eot|>",
        " to=user<|message|>Yes<|eot|>",
        " to=self<|message|>So<|eom|><|start|>assistant to=user<|message|>Yes<|eot|>",
        "<|eot|>",
    ),
    "gptoss": Model(
        "<|return|>",
        "<|start|> <|end|> <|message|> <|channel|> <|call|>",
        "<|channel|>final<|message|>Yes<|return|>",
        "<|channel|>analysis<|message|>So<|end|><|start|>assistant<|channel|>final<|message|>Yes<|return|>",
        "<|call|>",
    ),
}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string", "description": "Its name"}}}
TOOLS = [{"type": "function", "function": {"name": "rain", "description": "Of a city", "parameters": PARAMETERS}}]
QUESTION = {"role": "user", "content": "Wet?"}
CALL = {"id": "call00001", "type": "function", "function": {"name": "rain", "arguments": {"city": "Bergen"}}}


@pytest.mark.parametrize("with_tools", [False, True])
@pytest.mark.parametrize("with_reasoning", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_the_saved_template_asks_as_the_run_trained(name, with_reasoning, with_tools, tmp_path):
    model, source = MODELS[name], shared(f"templates/{name}.jinja").read_text(encoding="utf-8")
    tokenizer = write_tokenizer(tmp_path / "model", source, "<s>", model.eos, model.special.split())
    thought, tools = {"reasoning_content": "So"} if with_reasoning else {}, TOOLS if with_tools else None
    answer = {"content": "", "tool_calls": [CALL]} if with_tools else {"content": "Yes"}
    messages = [QUESTION, {"role": "assistant"} | answer | thought]
    if with_tools:  # Some prompts open a thought after the result, which this answer lacks.
        result = {"role": "tool", "content": "7", "tool_call_id": CALL["id"]}
        messages += [result, {"role": "assistant", "content": "Yes"}]
    data = prepared(tokenizer, [{"messages": messages, "tools": tools}])
    data.tokenizer.save(tmp_path / "adapter")
    saved, samples = Tokenizer.from_folder(tmp_path / "adapter"), describe(data)["samples"]
    prompt = saved.decode(saved.encode_prompt([QUESTION], tools))
    theirs = AutoTokenizer.from_pretrained(tmp_path / "adapter")
    assert prompt == theirs.apply_chat_template([QUESTION], tools=tools, add_generation_prompt=True, tokenize=False)
    assert samples[0]["text"].startswith(prompt)
    assert not model.switch or (model.switch in prompt) == with_reasoning
    spans = [span for sample in samples for span in sample["trained"]]
    if with_tools:
        assert "Bergen" in spans[0] and spans[0].endswith(model.call_end) and ("So" in spans[0]) == with_reasoning
        assert spans[1].endswith(model.plain[model.plain.index("Yes") :])
    else:
        assert samples[0]["text"].startswith(prompt + (model.reasoned if with_reasoning else model.plain))
    for span in spans:  # Generation stops where each answer ends, and not before.
        assert [token in saved.stop_ids for token in saved.encode(span)].index(True) == len(saved.encode(span)) - 1
