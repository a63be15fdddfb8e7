"""Exact match on WikiSQL before and after the run of tutorials/first-finetune.md, beside a whole epoch of AdamW.

    python -m benchmarks wikisql FOLDER

FOLDER holds train.jsonl, valid.jsonl and test.jsonl. PEFT gets the tokens, steps and learning rates of the AdamW
run, and its answers are written by Transformers.
"""

import argparse
import contextlib
import json
import math
import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

import litlora
from benchmarks.runners import Case, Machine
from benchmarks.tables import header
from litlora.options.parser import parse_options
from litlora.train.optimizer import learning_rate

MARKER = "\nA: "
MAX_NEW_TOKENS = 100
SETTINGS = {"litlora": {"train.epochs": 0.75, "train.global_batch_size": 8}, "adamw": {"optimizer.lr": 1e-3}}


def train_peft(case: Case) -> torch.nn.Module:
    job, options = case.job, parse_options(None, None, case.options)[0]
    torch.manual_seed(options.seed)
    base = AutoModelForCausalLM.from_pretrained(job["model"], dtype=getattr(torch, job["dtype"])).to(job["device"])
    model = get_peft_model(base, LoraConfig(r=job["rank"], lora_alpha=job["rank"], target_modules="all-linear"))
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=options.optimizer.betas, weight_decay=options.optimizer.weight_decay)
    pad = DataCollatorForSeq2Seq(_tokenizer(job["model"], "right"))
    for step, rows in enumerate(job["steps"], start=1):
        optimizer.param_groups[0]["lr"] = learning_rate(step, len(job["steps"]), options)
        loss = model(**pad(rows).to(job["device"])).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, options.train.max_norm)
        optimizer.step()
        optimizer.zero_grad()
        print(f"PEFT step {step}: loss {loss.item():.3f}", file=sys.stderr)
    return model.eval()


def transformers_matches(model: torch.nn.Module, folder: str, texts: list[str]) -> list[bool]:
    tokenizer, matches = _tokenizer(folder, "left"), []
    for first in range(0, len(texts), 25):
        parts = [text.rpartition(MARKER) for text in texts[first : first + 25]]
        prompts = tokenizer([before + MARKER.rstrip() for before, _, _ in parts], padding=True, return_tensors="pt")
        written = model.generate(**prompts.to(model.device), max_new_tokens=MAX_NEW_TOKENS, do_sample=False)
        answers = tokenizer.batch_decode(written[:, prompts.input_ids.shape[1] :], skip_special_tokens=True)
        matches += [
            answer.partition("\n")[0].strip() == part[2].strip() for answer, part in zip(answers, parts, strict=True)
        ]
    return matches


def _tokenizer(folder: str, side: str) -> AutoTokenizer:
    tokenizer = AutoTokenizer.from_pretrained(folder, padding_side=side, clean_up_tokenization_spaces=False)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def show(name: str, loss: float, matches: list[bool]) -> None:
    share = sum(matches) / len(matches)
    print(f"| {name} | {loss:.3f} | {share:.0%} | {math.sqrt(share * (1 - share) / len(matches)):.0%} |", flush=True)


def main(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--tools", nargs="+", choices=["base", *SETTINGS, "peft"], default=["base", *SETTINGS, "peft"])
    parser.add_argument("--seed", type=int, default=1337)
    args = parser.parse_args()
    machine, test = Machine.present(), args.folder / "test.jsonl"
    options = {
        "checkpoint_dir": args.model,
        "data.path": str(args.folder),
        "data.response_marker": MARKER,
        "seed": args.seed,
        "accelerator": machine.device,
        "precision": machine.precision,
    }
    print(header("Model", "Test loss", "Exact match", "Standard error"))
    with tempfile.TemporaryDirectory() as scratch:
        for tool in (tool for tool in args.tools if tool != "peft"):
            with contextlib.redirect_stdout(sys.stderr):
                model, began = args.model, time.process_time()
                if tool != "base":
                    model = litlora.finetune_lora(**options | SETTINGS[tool], out_dir=Path(scratch, tool)).out_dir
                    print(f"The run took {time.process_time() - began:.0f} CPU seconds.")
                data = {"path": test, "response_marker": MARKER}
                report = litlora.evaluate(model, data=data, stop="\n", max_new_tokens=MAX_NEW_TOKENS, compare=False)
            result = report["model" if tool == "base" else "tuned"]
            show(tool, result["loss"], [answer["match"] for answer in result["answers"]])
        if "peft" in args.tools:
            case = Case("wikisql", options | SETTINGS["adamw"], 0, Path(scratch))
            model = train_peft(case)
            model.save_pretrained(Path(scratch, "peft"))
            with contextlib.redirect_stdout(sys.stderr):
                data = {"path": test, "response_marker": MARKER}
                report = litlora.evaluate(Path(scratch, "peft"), data=data, exact_match=False, compare=False)
            texts = [json.loads(line)["text"] for line in test.read_text(encoding="utf-8").splitlines()]
            show("PEFT", report["tuned"]["loss"], transformers_matches(model, case.job["model"], texts))
