import contextlib
import random
from dataclasses import replace

import pytest
import torch

from litlora.errors import OptionError
from litlora.generation.engine import Engine, Request
from litlora.model.adapted import AdaptedModel
from litlora.model.config import LoRAConfig
from litlora.ops.kernels import uses
from litlora.options.inference import SamplingOptions
from tests import oracles, tiny
from tests.families.variants import DECODERS, write_variant
from tests.tiny import generate

PROMPTS = [[5, 80, 13, 200], list(range(40, 59)), [7], list(range(100, 128))]
LIMITS = [30, 9, 14, 5]
LORA = LoRAConfig(parts=tiny.BLOCK_PARTS, rank=2)


def transformers_answer(folder, prompt, count):
    oracle = oracles.transformers_model(folder)  # A new one, as dynamic RoPE remembers the longest text.
    written = oracle.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False, eos_token_id=None)
    return written[0, len(prompt) :].tolist()


def request_of(prompt, limit, **sampling):
    return Request(prompt, SamplingOptions(max_new_tokens=limit, **sampling), log_probs=2)


def together(engine, prompts=PROMPTS, limits=LIMITS):
    generations = [engine.add(request_of(*pair)) for pair in zip(prompts, limits, strict=True)]
    return [generation.tokens for generation in engine.run(generations)]


def count_tokens(model):
    """The tokens of each forward pass from now on."""
    counts = []
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0].tokens)))
    return counts


def assert_same_answer(ours, expected, atol=1e-4):
    assert ours.tokens == expected.tokens[: len(ours.tokens)]
    chosen = [each.chosen for each in ours.log_probs]
    assert chosen == pytest.approx([each.chosen for each in expected.log_probs[: len(chosen)]], abs=atol)


def alone(model, request):
    engine = Engine(model)
    return next(engine.run([engine.add(request)]))


@pytest.fixture
def small_chunks(monkeypatch):
    """Prompts are prefilled in chunks, and the KV cache has to grow."""
    monkeypatch.setattr("litlora.generation.engine.FORWARD_TOKENS", 11)
    monkeypatch.setattr("litlora.generation.engine.CAPACITY_STEP", 2)
    monkeypatch.setattr("litlora.generation.engine._USUAL_ANSWER", 2)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*DECODERS, "llama dynamic", "phi3 longrope", "falcon grouped"])
def test_greedy_generation_equals_transformers(variant, tmp_path, small_chunks):
    model, _ = tiny.load_model(write_variant(variant, tmp_path))
    expected = [transformers_answer(tmp_path, *pair) for pair in zip(PROMPTS, LIMITS, strict=True)]
    assert together(Engine(model)) == expected
    first = expected[0]
    assert generate(Engine(model), PROMPTS[:1], 30, stop_ids={first[9]}) == [first[: first.index(first[9])]]


@torch.no_grad()
def test_longrope_rotates_the_earlier_keys_anew_at_its_switch(tmp_path, small_chunks):
    """As Transformers does for Phi-3, and as a forward pass over the whole text does."""
    model, _ = tiny.load_model(write_variant("llama longrope", tmp_path))
    oracle = oracles.transformers_model(tmp_path)
    for prompt, answer in zip(PROMPTS, together(Engine(model)), strict=True):
        texts = [torch.tensor([prompt + answer[:count]]) for count in range(len(answer))]
        assert answer == [int(oracle(text).logits[0, -1].argmax()) for text in texts]


@torch.no_grad()
@pytest.mark.parametrize(
    ("variant", "computed"),
    [("llama", [10, 12, 1, 27, 5]), ("llama dynamic", [10, 12, 1, 35, 40]), ("llama longrope", [10, 12, 1, 35, 5])],
)
def test_a_prefix_is_reused_unless_its_keys_would_differ(variant, computed, tmp_path):
    model, _ = tiny.load_model(write_variant(variant, tmp_path))
    text = list(range(40))
    prompts = [text[:10], text[:8] + [99] * 12, text[:8], text[:35], text]
    expected = [alone(model, request_of(prompt, 1)) for prompt in prompts]
    engine, counts = Engine(model), count_tokens(model)
    for each in expected:
        assert_same_answer(*engine.run([engine.add(each.request)]), each)
    assert counts == computed


def test_a_shared_prompt_is_computed_once_and_a_finished_request_costs_nothing(tied_llama):
    model, system = tiny.load_model(tied_llama)[0], list(range(30))
    engine, counts = Engine(model, batch_size=8), count_tokens(model)
    prompts = [system + [own] * 10 for own in (50, 60) for _ in range(4)] + [system + [70] * 5]
    together(engine, prompts, [1, 2, 3, 3, 1, 2, 3, 3, 1])
    assert counts == [30, 9 + 9, 8, 5, 6, 4]


def test_a_recurrent_state_is_kept_at_a_common_prefix(tmp_path):
    model, system = tiny.load_model(write_variant("lfm2", tmp_path))[0], list(range(30))
    prompts = [system + [own] * 5 for own in (50, 60, 70, 80)]
    expected = [alone(model, request_of(prompt, 1)).tokens for prompt in prompts]
    engine, counts = Engine(model, batch_size=1), count_tokens(model)
    assert together(engine, prompts, [1] * 4) == expected and counts == [35, 30, 5, 5, 5]


@torch.no_grad()
def test_log_probabilities_are_those_of_transformers(tied_llama):
    answer = alone(tiny.load_model(tied_llama)[0], request_of(PROMPTS[0], 6, temperature=0.7, top_k=9, seed=1))
    table = oracles.transformers_model(tied_llama)(torch.tensor([PROMPTS[0] + answer.tokens])).logits[0, 3:-1]
    for row, token, ours in zip(table.log_softmax(-1), answer.tokens, answer.log_probs, strict=True):
        values, ids = row.topk(2)
        assert ours.chosen == pytest.approx(float(row[token]), abs=1e-4)
        assert dict(ours.likeliest) == pytest.approx(dict(zip(ids.tolist(), values.tolist(), strict=True)), abs=1e-4)


def check_comings_and_goings(model, engine, steps=40):
    """Requests with common prefixes, their own sampling and two adapters join and are cancelled at random."""
    draw, models = random.Random(0), [None, AdaptedModel.without_adapter(model)]
    texts, generations = [list(range(20, 50)), [*range(20, 33), *range(90, 107)], [7] * 30], []
    samplings = [
        {},
        {"temperature": 1.0, "seed": 1},
        {"temperature": 0.5, "top_p": 0.9, "seed": 2, "repetition_penalty": 2},
    ]
    for _ in range(steps):
        for _ in range(draw.choice([0, 0, 0, 1, 3])):
            earlier = [[*each.request.prompt, *each.tokens, 3] for each in generations[-2:]]
            prompt = draw.choice([*earlier, *(text[: draw.choice([1, 12, 30])] for text in texts)])
            request = request_of(prompt, draw.randint(1, 12), **draw.choice(samplings))
            generations.append(engine.add(replace(request, model=draw.choice([None, *models]))))
        if generations and draw.random() < 0.1:
            engine.cancel(draw.choice(generations[-4:]))
        engine.step()
        yield
    for generation in engine.run(generations):
        assert_same_answer(generation, alone(model, generation.request))
        assert generation.finish_reason == "cancelled" or len(generation.tokens) == generation.limit


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["gemma4", "qwen3_5", "llama dynamic", "llama longrope"])
def test_an_answer_does_not_depend_on_the_others_and_memory_is_bounded(variant, tmp_path, small_chunks):
    model, _ = tiny.load_model(write_variant(variant, tmp_path), LORA)
    engine = Engine(model, batch_size=6, cached_tokens=150)
    for _ in check_comings_and_goings(model, engine):
        held = [next(c for c in slots._used_caches if c.rewinds).stores for slots in engine._slots.values()]
        assert sum(keys.shape[0] * keys.shape[2] for stores in held for keys in stores[:1]) <= 150


@pytest.mark.parametrize("variant", ["llama dynamic", "lfm2"])
def test_a_preempted_request_goes_on_as_it_would_have(variant, tmp_path, small_chunks):
    model, _ = tiny.load_model(write_variant(variant, tmp_path))
    engine, requests = (
        Engine(model, cached_tokens=80),
        [request_of([n] * 30, 16, temperature=1, seed=0) for n in (1, 2)],
    )
    first, second = map(engine.add, requests)
    while len(first.tokens) < 15:
        engine.step()
    assert list(engine._waiting) == [second] and len(second.tokens) > 3
    for generation in engine.run([first, second]):
        assert_same_answer(generation, alone(model, generation.request))


def test_a_request_that_fails_stops_no_other(tied_llama):
    model, _ = tiny.load_model(tied_llama)
    expected, engine = together(Engine(model)), Engine(model)

    def fail(_, inputs):
        if 251 in inputs[0].tokens:
            raise RuntimeError("no memory")

    model.register_forward_pre_hook(fail)
    good = [engine.add(request_of(*pair)) for pair in zip(PROMPTS, LIMITS, strict=True)]
    engine.step()
    bad = engine.add(request_of([251], 3))
    while engine.unfinished:
        with contextlib.suppress(RuntimeError):
            engine.step()
    assert [each.tokens for each in good] == expected and str(bad.error) == "no memory"


def test_an_overflow_ends_its_request_and_leaves_nothing_in_its_slot(untied_qwen):
    model, _ = tiny.load_model(untied_qwen)
    expected, engine = together(Engine(model)), Engine(model)
    model.embedding.weight[251] = torch.nan
    with pytest.raises(OptionError, match="32-true"):
        together(engine, [[251] * 40] * 4)
    assert together(engine) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variant", "quantize", "rows"),
    [
        ("llama", "nf4", 1),
        ("qwen3", "nf4", 2),
        ("gemma2", None, 2),
        ("gpt_neox", None, 2),
        ("gpt2", None, 1),
    ],
)
def test_a_gpus_kernels_and_graphs_decode_as_the_cpu_does(variant, quantize, rows, tmp_path):
    folder = write_variant(variant, tmp_path)
    model = tiny.load_model(folder, LORA, "16-mixed", device=torch.device("cuda", 0), quantize=quantize)[0]
    on_gpu = Engine(model, may_graph=True, say=pytest.fail)
    on_cpu = Engine(tiny.load_model(folder, LORA, quantize=quantize)[0])
    assert uses("decode", on_gpu.device) and (not quantize or uses("packed_matmul", on_gpu.device))
    has_tensor_cores = torch.cuda.get_device_capability() >= (8, 0)
    assert (
        uses("decode_attention", on_gpu.device, torch.float16, model.config.attentions[0].head_size) == has_tensor_cores
    )
    requests = [replace(request_of(prompt, 4), log_probs=256) for prompt in [list(range(40, 75)), [7]][:rows]]
    on_gpu._agree = on_cpu._agree = lambda tokens: [9] * len(tokens)  # Rounding could change a greedy choice.
    ours, expected = (
        torch.tensor([sorted(p.likeliest) for each in e.run(list(map(e.add, requests))) for p in each.log_probs])[
            ..., 1
        ]
        for e in (on_gpu, on_cpu)
    )
    assert (ours - expected).norm() < 0.02 * (expected - expected.mean()).norm()


def test_answers_end_with_the_context(tied_llama):
    model, _ = tiny.load_model(tied_llama)
    prompts = [[3] * 250, [4] * 255, [5] * 300, [6]]
    assert list(map(len, together(Engine(model), prompts, [10**9, 9, 9, 9]))) == [6, 1, 0, 9]
