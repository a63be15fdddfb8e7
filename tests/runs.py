"""Several whole runs in one group of ranks, since starting ranks takes longer than training a tiny model."""

import contextlib

import pytest
import torch
from safetensors.torch import load_file

from litlora.commands.finetune_lora import prepared_job
from litlora.options.parser import parse_options
from litlora.parallel.launch import launch
from litlora.train.callbacks import UserFunctions
from litlora.train.start import run


def job_of(options, out_dir, functions=None):
    parsed = parse_options(None, None, options | {"out_dir": out_dir})
    return prepared_job(*parsed, lambda line: None, functions=functions)


def run_each(jobs, report):
    return {name: run(job, report) for name, job in jobs.items()}


def run_together(named_options, ranks, out_dir, function=run_each):
    """Those with rewards must all have the same ones, and the same rows."""
    with contextlib.ExitStack() as stack:
        functions = UserFunctions()
        jobs = {
            name: stack.enter_context(
                job_of({"eval.samples": 0} | options | {"devices": ranks}, out_dir / str(index), functions)
            )
            for index, (name, options) in enumerate(named_options.items())
        }
        if ranks == 1:
            return function(jobs, functions.serving(lambda event: None))
        return launch(
            function, jobs, ranks, next(iter(jobs.values())).devices.type, functions.serving(lambda event: None)
        )


def adapter_of(result):
    return load_file(result.adapter_dir / "adapter_model.safetensors")


def assert_same_training(result, expected):
    """To float32 rounding. AdamW magnifies that where a gradient is near zero, hence the adapters' wider bound."""
    assert result.train_loss == pytest.approx(expected.train_loss, rel=2e-6)
    assert [v.loss for v in result.validations] == pytest.approx([v.loss for v in expected.validations], rel=2e-6)
    assert (result.tokens, result.trained_tokens) == (expected.tokens, expected.trained_tokens)
    torch.testing.assert_close(adapter_of(result), adapter_of(expected), atol=5e-5, rtol=0)
