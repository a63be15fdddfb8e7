"""One CPU rank of Transformers with PEFT under FSDP2, in a bare loop. It writes the timed steps' seconds.

torchrun --nproc-per-node 2 -m benchmarks.sharded_peer JOB.json OUT.json
"""

import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from peft import LoraConfig, get_peft_model
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM

from benchmarks.peers import TARGETS


def measure(job: dict[str, Any]) -> dict[int, float]:
    """By the number of micro-batches. Rows are sorted by length, so that they need less padding."""
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"], use_cache=False)
    blocks, mesh = model.model.layers, dist.init_device_mesh("cpu", (dist.get_world_size(),))
    model = get_peft_model(model, LoraConfig(r=job["rank"], lora_alpha=job["rank"], target_modules=TARGETS))
    for module in (*blocks, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4)

    def step(rows: list[dict[str, list[int]]], accumulation: int) -> None:
        own = sorted(rows, key=lambda row: len(row["input_ids"]))[dist.get_rank() :: dist.get_world_size()]
        for index in range(accumulation):
            some = own[len(own) * index // accumulation : len(own) * (index + 1) // accumulation]
            ids = pad_sequence([torch.tensor(row["input_ids"]) for row in some], batch_first=True)
            labels = pad_sequence([torch.tensor(row["labels"]) for row in some], batch_first=True, padding_value=-100)
            (model(input_ids=ids, labels=labels).loss / accumulation).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    step(job["steps"][0][: dist.get_world_size()], 1)
    seconds = {}
    for accumulation in job["accumulations"]:
        dist.barrier()
        began = time.perf_counter()
        for rows in job["steps"][job["warmup"] :]:
            step(rows, accumulation)
        seconds[accumulation] = time.perf_counter() - began
    return seconds


if __name__ == "__main__":
    dist.init_process_group("gloo")
    result = measure(json.loads(Path(sys.argv[1]).read_text()))
    if dist.get_rank() == 0:
        Path(sys.argv[2]).write_text(json.dumps(result))
    dist.destroy_process_group()
