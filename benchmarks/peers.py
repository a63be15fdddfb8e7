"""Train with one peer on a benchmark's steps, and write how long the timed ones took.

python -m benchmarks.peers JOB.json CONFIGURATION OUT.json
"""

import importlib.util
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
EVERY_WEIGHT = "Transformers"  # The one configuration that trains no adapters
Job = dict[str, Any]


class Clock:
    """Times the steps after the warm-up. In a probe, it profiles the second one to see which attention runs."""

    def __init__(self, job: Job) -> None:
        self.step, self.steps, self.warmup = 0, len(job["steps"]), job["warmup"]
        self.probe = job.get("probe", False)
        self.times: list[float] = []
        self.profile = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
        self.operators: set[str] = set()

    def update_done(self) -> None:
        self.step += 1
        if self.step == 1:
            print("step 1/", flush=True)
        if self.probe and self.step == 1:
            self.profile.start()
        if self.probe and self.step == 2:
            self.profile.stop()
            self.operators = {event.key.lower() for event in self.profile.key_averages()}
        if self.step in (self.warmup, self.steps):
            if torch.accelerator.is_available():
                torch.accelerator.synchronize()
            self.times.append(time.perf_counter())

    @property
    def attention(self) -> str:
        seen = " ".join(name for name in self.operators if "att" in name)
        kinds = {"_math": "UNFUSED", "cudnn": "cuDNN", "flash": "flash", "efficient": "memory-efficient"}
        return next((kind for mark, kind in kinds.items() if mark in seen), "UNFUSED")


def _rows(job: Job) -> list[dict[str, list[int]]]:
    """Sorted within each step, so that several micro-batches need less padding than one."""
    return [row for global_batch in job["steps"] for row in sorted(global_batch, key=lambda row: len(row["input_ids"]))]


def _run_sft_trainer(model: Any, tokenizer: Any, job: Job, clock: Clock, accumulation: int, **settings: Any) -> None:
    from datasets import Dataset
    from transformers import TrainerCallback
    from trl import SFTConfig, SFTTrainer

    class Tick(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            clock.update_done()

    arguments = SFTConfig(
        output_dir=job["out_dir"],
        per_device_train_batch_size=len(job["steps"][0]) // accumulation,
        gradient_accumulation_steps=accumulation,
        train_sampling_strategy="sequential",
        max_steps=clock.steps,
        max_length=None,
        learning_rate=2e-4,
        optim="adamw_torch_fused",
        bf16=job["dtype"] == "bfloat16",
        fp16=job["dtype"] == "float16",
        use_cpu=job["device"] == "cpu",
        gradient_checkpointing=False,
        logging_steps=clock.steps,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **settings,
    )
    data = Dataset.from_list(_rows(job))
    trainer = SFTTrainer(
        model=model, args=arguments, train_dataset=data, processing_class=tokenizer, callbacks=[Tick()]
    )
    if settings.get("padding_free") and not trainer.padding_free:
        raise RuntimeError("The peer fell back to padded batches.")
    trainer.train()
    trainer.save_model()


def run_trl(job: Job, clock: Clock, accumulation: int, attention: str = "sdpa", **settings: Any) -> None:
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM, AutoTokenizer

    attention = job.get("attention", attention)
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=job["dtype"], attn_implementation=attention)
    targets = {"target_modules": job.get("targets", TARGETS), "target_parameters": job.get("target_parameters")}
    adapters = LoraConfig(r=job["rank"], lora_alpha=job["rank"], task_type="CAUSAL_LM", **targets)
    tokenizer = AutoTokenizer.from_pretrained(job["model"])
    _run_sft_trainer(get_peft_model(model, adapters), tokenizer, job, clock, accumulation, **settings)


def import_peer(modules: Sequence[str]) -> None:
    """Unsloth has to patch Transformers before anything else imports that."""
    if "unsloth" in modules:  # Or it leaves a folder in the working one.
        os.environ.setdefault("UNSLOTH_COMPILE_LOCATION", tempfile.mkdtemp())
    if "unsloth" in modules and "unsloth" not in sys.modules and torch.__version__ < "2.12":
        from torch.nn.attention import varlen

        # Unsloth drops to slow attention there, only for want of the argument `enable_gqa`.
        original = varlen.varlen_attn
        varlen._should_use_cudnn = lambda index: False
        varlen.varlen_attn = lambda *tensors, window_size=(-1, -1), enable_gqa=False, **rest: original(
            *tensors, window_size=window_size, **rest
        )
    for module in modules:
        importlib.import_module(module)
    from trl import SFTTrainer  # noqa: F401  # TRL imports it on first use.


def run_liger(job: Job, clock: Clock) -> None:
    run_trl(job, clock, job.get("accumulation", 1), use_liger_kernel=True)


def run_unsloth(job: Job, clock: Clock) -> None:
    import_peer(["unsloth"])
    from unsloth import FastLanguageModel

    longest, rank = max(len(row["input_ids"]) for row in _rows(job)), job["rank"]
    model, tokenizer = FastLanguageModel.from_pretrained(
        job["model"], max_seq_length=longest, load_in_4bit=False, use_gradient_checkpointing=False
    )
    model = FastLanguageModel.get_peft_model(
        model, r=rank, lora_alpha=rank, lora_dropout=0, target_modules=TARGETS, use_gradient_checkpointing=False
    )
    _run_sft_trainer(model, tokenizer, job, clock, accumulation=1, padding_free=True)


def run_litgpt(job: Job, clock: Clock, accumulation: int) -> None:
    """LitGPT's model and loss in the body of its loop, with random weights: its command needs converted ones."""
    from lightning import Fabric
    from litgpt.lora import GPT, Config, mark_only_lora_as_trainable
    from litgpt.utils import chunked_cross_entropy

    rows, size = _rows(job), len(job["steps"][0]) // accumulation
    shape = {"n_layer": "layers", "n_embd": "width", "n_head": "heads", "n_query_groups": "kv_heads"}
    shape |= {"head_size": "head_size", "intermediate_size": "mlp_width", "padded_vocab_size": "vocab_size"}
    settings = {theirs: job["shape"][ours] for theirs, ours in shape.items()}
    settings |= {f"lora_{part}": True for part in ("query", "key", "value", "projection", "mlp")}
    settings |= {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP", "bias": False, "parallel_residual": False}
    settings |= {"rotary_percentage": 1.0, "block_size": max(len(row["input_ids"]) for row in rows)}
    precision = {"bfloat16": "bf16-true", "float16": "16-true", "float32": "32-true"}[job["dtype"]]
    with Fabric(accelerator=job["device"], devices=1, precision=precision).init_module():
        model = GPT(Config(lora_r=job["rank"], lora_alpha=job["rank"], **settings))
    mark_only_lora_as_trainable(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=2e-4, fused=True)
    for count, first in enumerate(range(0, len(rows), size), 1):
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows[first : first + size]], True, pad)
            for key, pad in (("input_ids", 0), ("labels", -100))
        )
        logits = model(ids.to(job["device"]), lm_head_chunk_size=128)
        logits[-1] = logits[-1][..., :-1, :]
        chunked_cross_entropy(logits, labels[..., 1:].to(job["device"])).backward()
        if count % accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
            clock.update_done()


def run_every_weight(job: Job, clock: Clock) -> None:
    """Transformers' model, from random weights, in the body of its Trainer's loop."""
    from transformers import AutoConfig, AutoModelForCausalLM

    config, device, dtype = AutoConfig.from_pretrained(job["model"]), job["device"], getattr(torch, job["dtype"])
    config.update({"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0, "use_cache": False})
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="sdpa").to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    scaler = torch.amp.GradScaler(device, enabled=dtype == torch.float16)
    for rows in job["steps"]:
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(row[key]) for row in rows], True, pad).to(device)
            for key, pad in (("input_ids", 0), ("labels", -100))
        )
        for some_ids, some_labels in zip(
            ids.chunk(job["accumulation"]), labels.chunk(job["accumulation"]), strict=True
        ):
            with torch.autocast(device, dtype, enabled=dtype != torch.float32):
                loss = model(some_ids, labels=some_labels).loss
            scaler.scale(loss / job["accumulation"]).backward()
        scaler.unscale_(optimizer)
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        clock.update_done()


@dataclass(frozen=True)
class Configuration:
    peer: str
    run: Callable[[Job, Clock], None]
    modules: tuple[str, ...]
    devices: tuple[str, ...]

    def runs_on(self, device: str) -> bool:
        return device in self.devices and all(map(importlib.util.find_spec, self.modules))


# The gradient accumulation that is worth trying on each device. A CPU gains more from less padding than from size.
_ACCUMULATIONS = {1: ("cuda", "mps"), 2: ("cuda", "mps"), 4: ("cuda", "mps", "cpu"), 8: ("cpu",)}
# Each peer is tried in all of its configurations that run here, and the fastest is reported.
CONFIGURATIONS = {
    **{
        f"accumulation {n}": Configuration("TRL", partial(run_trl, accumulation=n), ("trl",), on)
        for n, on in _ACCUMULATIONS.items()
    },
    "Liger": Configuration("TRL", run_liger, ("trl", "liger_kernel"), ("cuda",)),
    "Liger, padding-free": Configuration(
        "TRL",
        partial(run_trl, accumulation=1, attention="flash_attention_2", use_liger_kernel=True, padding_free=True),
        ("trl", "liger_kernel", "flash_attn"),
        ("cuda",),
    ),
    "padding-free": Configuration("Unsloth", run_unsloth, ("unsloth",), ("cuda",)),
    **{
        f"bare loop, accumulation {n}": Configuration("LitGPT", partial(run_litgpt, accumulation=n), ("litgpt",), on)
        for n, on in _ACCUMULATIONS.items()
    },
}


def measure(job: Job, configuration: str) -> dict[str, Any]:
    clock = Clock(job)
    (run_every_weight if configuration == EVERY_WEIGHT else CONFIGURATIONS[configuration].run)(job, clock)
    from litlora.train.memory import peak_bytes  # Only now, so that it is not part of the peer's start.

    first, last = clock.times
    peak = peak_bytes(torch.device(job["device"]))
    return {"seconds": last - first, "peak_bytes": peak, "attention": clock.attention}


if __name__ == "__main__":
    Path(sys.argv[3]).write_text(json.dumps(measure(json.loads(Path(sys.argv[1]).read_text()), sys.argv[2])))
