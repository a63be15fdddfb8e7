"""Peak memory and time of merge_lora, on random bfloat16 weights in the shape of a real model.

    python -m benchmarks.merge --model meta-llama/Meta-Llama-3-70B-Instruct --blocks 2

It needs disk space for the model twice. Each merge runs in a process of its own, on the CPU.
"""

import argparse
import math
import multiprocessing
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch
from tokenizers import Tokenizer, models, pre_tokenizers

import litlora
from benchmarks.model_shapes import MODELS, config_of
from litlora.checkpoint.adapter import write_adapter
from litlora.checkpoint.files import write_json
from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.shard_writer import LazyTensor, write_shards
from litlora.model.config import Dtypes, LoRAConfig
from litlora.options.run import FinetuneOptions
from litlora.train.memory import peak_bytes


def write_base(model: str, blocks: int | None, folder: Path) -> Checkpoint:
    folder.mkdir()
    write_json(folder / "config.json", config_of(model) | ({"num_hidden_layers": blocks} if blocks else {}))
    tokenizer = Tokenizer(models.WordLevel({"</s>": 0, "word": 1}, "word"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": "</s>"})
    checkpoint, noise = Checkpoint.open(str(folder)), (0.02 * torch.randn(2**24 + 1)).bfloat16()

    def pieces(shape: tuple[int, ...]) -> Iterator[torch.Tensor]:
        count = math.prod(shape)
        return (noise[: count - start] + (len(shape) == 1) for start in range(0, count, len(noise)))

    stored = checkpoint.stored_shapes(checkpoint.empty_model(LoRAConfig(), Dtypes()))
    shapes = {name: shape for _, parts in stored for name, shape in parts.items()}
    write_shards(folder, [LazyTensor(name, s, torch.bfloat16, partial(pieces, s)) for name, s in shapes.items()])
    return checkpoint


def merge(adapter: Path, check: bool) -> tuple[float, float]:
    began = time.perf_counter()
    merged = litlora.merge_lora(adapter, check=check, accelerator="cpu")
    seconds = time.perf_counter() - began
    shutil.rmtree(merged.out_dir)
    return peak_bytes(torch.device("cpu")) / 2**30, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, default="meta-llama/Meta-Llama-3-70B-Instruct", metavar="HUB_ID")
    parser.add_argument("--blocks", type=int, default=2, help="0 for all of the model's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, adapter = write_base(arguments.model, arguments.blocks, Path(folder, "base")), Path(folder, "final")
        model = checkpoint.empty_model(LoRAConfig(FinetuneOptions("base").adapted_parts, 16, 16), Dtypes())
        values = {name: 0.005 * torch.randn(p.shape) for name, p in model.named_parameters() if p.requires_grad}
        adapter.mkdir()
        write_adapter(adapter, model, checkpoint, values)
        for check in (False, True):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                peak, seconds = pool.apply(merge, (adapter, check))
            print(f"check {str(check).lower()}: peak {peak:.2f} GiB, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
