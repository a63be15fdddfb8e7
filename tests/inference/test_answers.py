from collections import Counter
from dataclasses import replace

import pytest
import torch
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models
from transformers import (
    AutoTokenizer,
    LogitsProcessorList,
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import litlora
from litlora.chat_format.tokenizer import Tokenizer
from litlora.generation.sampling import AnswerText, Sampler, sample
from litlora.inference.prompts import encode
from litlora.inference.source import ModelSource
from litlora.options.inference import SamplingOptions
from tests import oracles


@pytest.fixture(scope="module")
def llm(untied_qwen):
    return litlora.load(untied_qwen, accelerator="cpu", precision="32-true")


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_k": 4, "top_p": 0.7}, [TopKLogitsWarper(4), TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        ({"repetition_penalty": 3.0}, [RepetitionPenaltyLogitsProcessor(3.0)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers(settings, warpers):
    logits, prompt, rows = torch.tensor([[0.4, 1.1, -0.3, 0.8, -1.0]]), [1, 2], 3000
    expected = LogitsProcessorList([TemperatureLogitsWarper(0.8), *warpers])(torch.tensor([prompt]), logits).softmax(1)
    options = SamplingOptions(temperature=0.8, seed=0, **settings)
    counts = Counter(sample(logits.expand(rows, -1), [Sampler(options, prompt, row) for row in range(rows)]))
    assert [counts[token] / rows for token in range(5)] == pytest.approx(expected[0].tolist(), abs=0.03)
    assert set(counts) == set(expected[0].nonzero().flatten().tolist())


def test_the_penalty_also_covers_the_answer():
    sampler = Sampler(SamplingOptions(repetition_penalty=2.0), [0], 0)
    for expected in (1, 2, 0):
        assert sample(torch.tensor([[1.0, 0.9, 0.8]]), [sampler]) == [expected]
        sampler.accept(expected)


def pieces(tokenizer, tokens, stops=()):
    answer = AnswerText(tokenizer, stops)
    given = [answer.add(token) for token in tokens if not answer.stopped]
    given.append(answer.finish())
    assert "".join(given) == answer.text
    return [piece for piece in given if piece]


def test_pieces_are_whole_characters_and_never_part_of_a_stop_text(tied_llama):
    tokenizer = Tokenizer.from_folder(tied_llama)  # It has a token for each byte.
    assert pieces(tokenizer, tokenizer.encode("é漢🙂a<|end|>b")) == ["é", "漢", "🙂", "a"]
    assert pieces(tokenizer, tokenizer.encode("a漢")[:-1]) == ["a", "\ufffd"]
    assert pieces(tokenizer, tokenizer.encode("aENb EEND c"), {"END", "zz"}) == ["a", "ENb", " ", "E"]
    assert pieces(tokenizer, tokenizer.encode("aEN"), {"END"}) == ["a", "EN"]


def test_sentencepiece_keeps_its_spaces_and_its_bytes(tied_llama):
    backend = Backend(models.BPE({"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3, "▁": 4}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    tokenizer, tokens = replace(Tokenizer.from_folder(tied_llama), backend=backend), [0, 1, 2, 3, 2, 3, 4, 4, 0]
    assert "".join(pieces(tokenizer, tokens)) == tokenizer.decode(tokens) == "a béé   a"
    assert AnswerText(tokenizer, (), before=[0]).add(1) == " b"


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.0, "top_p": 0.9, "seed": 3}, {"stop": ["a", "\\n", "5"]}])
def test_the_batch_size_changes_no_answer(llm, sampling):
    prompts = [
        "a",
        "Say it again: river stone",
        "a",
        [{"role": "system", "content": "Hm"}, {"role": "user", "content": "b"}],
    ]
    alone, together = (llm.generate_batch(prompts, batch_size=n, max_new_tokens=12, **sampling) for n in (1, None))
    assert alone == together and (alone[0] == alone[2]) == ("seed" not in sampling)
    assert llm.generate("a", 12, **sampling) == alone[0]


def test_a_prompt_past_the_context_is_refused(llm):
    with pytest.raises(litlora.OptionError, match=r"319 tokens.*context of 256"):
        llm.generate("a" * 301)


def test_a_chat_computes_only_what_is_new_and_forgets_what_no_longer_fits(llm):
    chat, counts = llm.chat("Be brief.", max_new_tokens=6), []
    chat.say("first " * 20)
    hook = llm.model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0].tokens)))
    answer = chat.say("second")
    hook.remove()
    assert answer == llm.generate(chat.messages[:-1], 6) and chat.left_out == 0
    assert counts[0] < len(llm.tokenizer.encode_prompt(chat.messages[:-1])) - 150
    answer = chat.say("third " * 15)
    assert chat.left_out == 2 and answer == llm.generate(chat.messages[:1] + chat.messages[3:-1], 6)
    with pytest.raises(litlora.OptionError, match="no room"):
        chat.say("a" * 300)
    assert len(chat.messages) == 7


def test_a_call_and_its_result_are_rendered_as_in_training(untied_qwen, monkeypatch):
    llm = litlora.load(untied_qwen)
    llm.source = replace(llm.source, tokenizer=replace(llm.tokenizer, template=llm.tokenizer.style_template("plain")))
    written = iter(llm.tokenizer.encode('{"arguments":{},"name":"go"}<|end|>Done<|end|>'))
    monkeypatch.setattr("litlora.generation.engine.sample", lambda *_: [next(written)])
    chat = llm.chat(tools=[{"name": "go"}])
    chat.say("Up")
    assert chat.say({"role": "tool", "content": "ok"}) == "Done"
    text = llm.tokenizer.decode(llm.tokenizer.encode_prompt(chat.messages[:-1]))
    assert 'Tool call: {"name": "go", "arguments": {}}<|end|>\n\n### Tool:\nok' in text


@pytest.mark.parametrize(("prompt", "skipped"), [("Q: it", " "), ("Q: it\nA: ", " "), ("Q: it\nA:", "")])
def test_a_markers_space_is_left_to_the_answer(prompt, skipped, smollm2):
    source = ModelSource.open(smollm2)
    tokenizer = replace(source.tokenizer, template=None)
    source = replace(source, tokenizer=tokenizer, recipe={"data": {"response_marker": "\\nA: "}})
    encoded = encode(source, prompt)
    assert (encoded.tokens, encoded.skip) == (tokenizer.encode("Q: it\nA: the")[:-1], skipped)


@pytest.mark.slow
def test_smollm2_answers_as_in_transformers(smollm2):
    messages = [{"role": "user", "content": "Translate to French: the tea is ready."}]
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    written = oracles.transformers_model(smollm2).generate(**inputs, max_new_tokens=12, do_sample=False)
    expected = tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    assert litlora.load(smollm2, accelerator="cpu", precision="32-true").generate(messages, 12) == expected
