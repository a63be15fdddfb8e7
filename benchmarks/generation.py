"""Time greedy generation beside Transformers.

    python -m benchmarks generation
    python -m benchmarks generation --model 8b --new_tokens 256 --batch_sizes 1 32

The first table has equal answers, without and with an adapter of rank 16 on all seven projections. The second has 64
prompts whose answers differ widely in length, which Transformers writes as one batch and by its continuous batching.

Both get the same prompts and write the same number of tokens. The time includes reading the prompts. In the first table
it is the best of the rounds, in which the two take turns.
"""

import argparse
import math
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

import litlora
from benchmarks.checkpoints import random_if_named
from benchmarks.tables import header, row
from litlora.inference.answers import GenerationRequest
from litlora.inference.llm import LLM
from litlora.inference.prompts import Prompt
from litlora.options.inference import SamplingOptions

COLUMNS = ("Adapter", "Batch", "litlora, tok/s", "Transformers, tok/s", "Ratio")
_PAGE = 32  # Tokens in a page of Transformers' KV cache
Clock = Callable[[], float]
Side = tuple[Callable[..., None], object]  # `ours` or `theirs`, with its model


def ours(llm: LLM, prompts: torch.Tensor, count: int) -> None:
    ours_varied(llm, prompts.tolist(), [count] * len(prompts))


def ours_varied(llm: LLM, prompts: list[list[int]], counts: list[int]) -> None:
    """All that `generate` does for each token, decoding the text included."""
    endless = replace(llm.tokenizer, stop_ids=frozenset())
    requests = [GenerationRequest(Prompt(prompt), count) for prompt, count in zip(prompts, counts, strict=True)]
    assert [answer.tokens for answer in llm.answers(requests, SamplingOptions(), None, endless)] == counts


def theirs(model: torch.nn.Module, prompts: torch.Tensor, count: int) -> None:
    theirs_padded(model, prompts.tolist(), [count])


def theirs_padded(model: torch.nn.Module, prompts: list[list[int]], counts: list[int]) -> None:
    """A batch runs until its longest answer has ended."""
    longest, count = max(map(len, prompts)), max(counts)
    padded = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts], device=model.device)
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "repetition_penalty": 1.0}
    written = model.generate(padded, attention_mask=(padded != 0).long(), max_new_tokens=count, **settings)
    assert len(written.tolist()[0]) == longest + count


def theirs_continuous(
    model: torch.nn.Module, prompts: list[list[int]], counts: list[int], at_once: int, clock: Clock
) -> float:
    """The seconds, without those of its set-up and warm-up."""
    settings = GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0)
    pages = sum(math.ceil((len(prompt) + count) / _PAGE) + 1 for prompt, count in zip(prompts, counts, strict=True))
    # Without flash attention, each token of a batch is scored against all of its keys. Small batches can be faster.
    batching = ContinuousBatchingConfig(
        page_size=_PAGE, num_blocks=2 * pages, max_batch_tokens=256, max_requests_per_batch=at_once
    )
    with model.continuous_batching_context_manager(settings, continuous_batching_config=batching) as manager:
        began = clock()
        for prompt, count in zip(prompts, counts, strict=True):
            manager.add_request(prompt, max_new_tokens=count)
        assert sorted(len(manager.get_result().generated_tokens) for _ in prompts) == sorted(counts)
        return clock() - began


def seconds(clock: Clock, write: Callable[..., None], *arguments: object) -> float:
    began = clock()
    write(*arguments)
    return clock() - began


def best_speeds(
    sides: Sequence[Side], rows: int, prompt_tokens: int, new_tokens: int, rounds: int, clock: Clock
) -> list[float]:
    """Tokens per second of each side."""
    prompts = torch.randint(100, 200, (rows, prompt_tokens), generator=torch.Generator().manual_seed(0))
    for write, model in sides:
        write(model, prompts, 3)
    times = [[seconds(clock, *side, prompts, new_tokens) for side in sides] for _ in range(rounds)]
    return [rows * new_tokens / min(own) for own in zip(*times, strict=True)]


def peer_of(llm: LLM) -> torch.nn.Module:
    folder, dtype = llm.source.checkpoint.source.folder, llm.model.dtypes.weights
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(llm.device_map.device).eval()


def varied_seconds(llm: LLM, counts: list[int], at_once: Sequence[int], clock: Clock) -> Iterator[tuple[str, float]]:
    """The prompts have 16 to 48 tokens, and share none."""
    draw, peer = random.Random(0), peer_of(llm)
    prompts = [[draw.randrange(1, 250) for _ in range(draw.randint(16, 48))] for _ in counts]
    for name, write, model in (("litlora", ours_varied, llm), ("Transformers, one batch", theirs_padded, peer)):
        write(model, prompts[:2], [2, 2])
        yield name, seconds(clock, write, model, prompts, counts)
    for most in at_once:
        name = f"Transformers, continuous batching of {most}"
        yield name, theirs_continuous(peer, prompts, counts, most, clock)


def compare(llm: LLM, sizes: Sequence[int], speeds: Callable[..., list[float]]) -> Iterator[list[str]]:
    """The cells under `COLUMNS`. `speeds` is `best_speeds` with all but its first two arguments."""
    peer = peer_of(llm)
    for adapted in (False, True):
        if adapted:
            peer = get_peft_model(peer, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM")).eval()
            with tempfile.TemporaryDirectory() as adapter:
                peer.save_pretrained(adapter)
                llm.load_adapter(adapter, check_base=False)
        for rows in sizes:
            fast, slow = speeds([(ours, llm), (theirs, peer)], rows)
            yield ["rank 16" if adapted else "none", str(rows), f"{fast:,.1f}", f"{slow:,.1f}", f"{fast / slow:.2f}"]


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="Or 1b or 8b, with random weights.")
    parser.add_argument("--precision")
    parser.add_argument("--batch_sizes", type=int, nargs="*", default=[1, 16], help="None skips the first table.")
    parser.add_argument("--longest_answer", type=int, default=128, help="Of the second table, which 0 skips.")
    parser.add_argument("--at_once", type=int, nargs="+", default=[16, 32], help="For continuous batching.")
    parser.add_argument("--prompt_tokens", type=int, default=64)
    parser.add_argument("--new_tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--cpu_time", action="store_true", help="For one thread on a machine that is not idle.")
    args = parser.parse_args()
    clock = time.process_time if args.cpu_time else time.perf_counter
    lengths = {"prompt_tokens": args.prompt_tokens, "new_tokens": args.new_tokens}

    with tempfile.TemporaryDirectory() as scratch:
        llm = litlora.load(random_if_named(args.model, Path(scratch, "model")), precision=args.precision)
        dtype, device = llm.model.dtypes.weights, llm.device_map.device
        print(f"{args.model} in {dtype} on {device}, {torch.get_num_threads()} threads\n")
        if args.batch_sizes:
            print(header(*COLUMNS))
            speeds = partial(best_speeds, **lengths, rounds=args.rounds, clock=clock)
            for cells in compare(llm, args.batch_sizes, speeds):
                print(row(*cells), flush=True)
        if args.longest_answer:
            counts = [math.ceil(args.longest_answer / 32 ** (index / 63)) for index in range(64)]
            random.Random(0).shuffle(counts)
            print(f"\n64 answers of {min(counts)} to {max(counts)} tokens, {sum(counts):,} in all\n")
            print(header("Program", "tok/s", "litlora over it"))
            times = []
            for name, taken in varied_seconds(llm.base, counts, args.at_once, clock):
                times.append(taken)
                print(row(name, f"{sum(counts) / taken:,.1f}", f"{taken / times[0]:.2f}"), flush=True)
