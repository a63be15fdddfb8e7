"""Time greedy generation beside Transformers, without and with an adapter of rank 16 on all seven projections.

    python -m benchmarks generation
    python -m benchmarks generation --model 8b --new_tokens 256 --batch_sizes 1 32

Both get the same prompts and write the same number of tokens. The time includes reading the prompts, and is the best of
the rounds, in which the two take turns.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

import litlora
from benchmarks.checkpoints import random_if_named
from benchmarks.tables import header, row
from litlora.inference.answers import AnswerBatch, GenerationRequest
from litlora.inference.llm import LLM
from litlora.inference.prompts import Prompt
from litlora.options.inference import SamplingOptions

COLUMNS = ("Adapter", "Batch", "litlora, tok/s", "Transformers, tok/s", "Ratio")
Clock = Callable[[], float]
Side = tuple[Callable[..., None], object]  # `ours` or `theirs`, with its model


def ours(llm: LLM, prompts: torch.Tensor, count: int) -> None:
    """All that `generate` does for each token, decoding the text included."""
    endless = replace(llm.tokenizer, stop_ids=frozenset())
    requests = [GenerationRequest(Prompt(prompt), count) for prompt in prompts.tolist()]
    assert all(a.tokens == count for a in AnswerBatch(llm.engine(), endless, requests, SamplingOptions()).finished())


def theirs(model: torch.nn.Module, prompts: torch.Tensor, count: int) -> None:
    prompts = prompts.to(model.device)
    settings = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0, "repetition_penalty": 1.0}
    written = model.generate(prompts, attention_mask=torch.ones_like(prompts), max_new_tokens=count, **settings)
    assert len(written.tolist()[0]) == prompts.shape[1] + count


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


def compare(llm: LLM, sizes: Sequence[int], speeds: Callable[..., list[float]]) -> Iterator[list[str]]:
    """The cells under `COLUMNS`. `speeds` is `best_speeds` with all but its first two arguments."""
    folder, dtype = llm.source.checkpoint.source.folder, llm.model.dtypes.weights
    peer = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(llm.device_map.device).eval()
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
    parser.add_argument("--batch_sizes", type=int, nargs="+", default=[1, 16])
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
        print(header(*COLUMNS))
        for cells in compare(llm, args.batch_sizes, partial(best_speeds, **lengths, rounds=args.rounds, clock=clock)):
            print(row(*cells), flush=True)
