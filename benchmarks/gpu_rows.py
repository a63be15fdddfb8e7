"""What each row of `python -m benchmarks gpu` does, in a process of its own.

Each imports for itself before it waits for its turn, since Unsloth has to come before Transformers, which Lightning
may import.
"""

import contextlib
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.schedule import own_records, record, wait_for_turn

_PEER_WARMUP = 6  # Steps. A peer has no graphs to capture, so it skips the rest of the untimed ones.
_PROFILED_STEPS, _PROFILED_KERNELS = 3, 40
_BATCH_SIZES = (1, 16)


def prepare(size: str, workloads: dict[str, dict[str, Any]], cases: dict[str, dict[str, Any]]) -> None:
    """Write a model, each workload's rows, and the same tokens as a job for the peers."""
    from benchmarks.checkpoints import CONFIGS, write_random_model
    from benchmarks.runners import Case
    from benchmarks.workloads import Workload, write_rows

    wait_for_turn()
    write_random_model(CONFIGS[size], Path(next(iter(cases.values()))["options"]["checkpoint_dir"]))
    for name, case in cases.items():
        options, data = case["options"], Path(case["options"]["data.path"])
        write_rows(Workload(**workloads[name]), options["train.max_steps"], data, CONFIGS[size]["vocab_size"])
        job, skipped = Case(name, options, case["warmup"], data.parent).job, max(0, case["warmup"] - _PEER_WARMUP)
        job |= {"steps": job["steps"][skipped:], "warmup": case["warmup"] - skipped, "probe": True}
        data.with_suffix(".json").write_text(json.dumps(job))


def compile_ahead(size: str, workload: dict[str, Any], options: dict[str, Any], matmuls: list[str]) -> None:
    """Fill the compiler's cache from a model of three blocks, while nothing is being timed."""
    from benchmarks.checkpoints import CONFIGS, write_zero_model
    from benchmarks.stepping import first_batches, started, step
    from benchmarks.workloads import Workload, write_rows

    wait_for_turn()
    with tempfile.TemporaryDirectory() as scratch:
        model = write_zero_model(CONFIGS[size] | {"num_hidden_layers": 3}, Path(scratch, "model"))
        data = write_rows(Workload(**workload), 2, Path(scratch, "rows.jsonl"), CONFIGS[size]["vocab_size"])
        options = {"optimizer.name": "spectral", "optimizer.lr": 0.01} | options  # Zeros give no automatic rate.
        for matmul in matmuls:
            with started(options | {"checkpoint_dir": model, "data.path": data, "matmul": matmul}) as trainer:
                step(trainer, first_batches(trainer, 1)[0])


def doctor(path: str) -> None:
    import litlora

    wait_for_turn()
    with open(path, "w") as file, contextlib.redirect_stdout(file):
        litlora.doctor()


def tests(part: int, parts: int, arguments: list[str]) -> None:
    """Every `parts`th `gpu` test, without those that an earlier call has seen pass."""
    import pytest

    earlier = {result["test"]: result["outcome"] for result in own_records()}

    class Recorder:
        @pytest.hookimpl(trylast=True)
        def pytest_collection_modifyitems(self, items: list[Any]) -> None:
            due = [item for item in items[part::parts] if earlier.get(item.nodeid) not in ("passed", "skipped")]
            items[:] = sorted(due, key=lambda item: item.nodeid in earlier)

        def pytest_collectreport(self, report: Any) -> None:
            if report.failed or report.nodeid in earlier:  # Such as a file that imports a missing package
                record(test=report.nodeid, outcome="failed" if report.failed else "collected")

        def pytest_runtest_logstart(self, nodeid: str) -> None:
            record(test=nodeid, outcome="unfinished")

        def pytest_runtest_logreport(self, report: Any) -> None:
            if report.when == "call" or not report.passed:
                record(test=report.nodeid, outcome=report.outcome)
            if report.failed:  # Pytest's own summary comes at an end that the time limit may not leave it.
                print(f"\n{report.nodeid}\n{report.longreprtext}", flush=True)

    wait_for_turn()
    settings = ["-q", "-m", "gpu", "--continue-on-collection-errors", "-p", "no:cacheprovider", "--tb=short"]
    sys.exit(pytest.main([*settings, *arguments], [Recorder()]) not in (0, pytest.ExitCode.NO_TESTS_COLLECTED))


def ours(options: dict[str, Any], warmup: int) -> None:
    from benchmarks.runners import timed_part
    from litlora import finetune_lora

    wait_for_turn()
    interval = max(1, (options["train.max_steps"] - warmup) // 3)  # The clock is read only for a log line.
    with tempfile.TemporaryDirectory() as out_dir:
        result = finetune_lora(**options, **{"train.log_interval": interval}, out_dir=out_dir)
        tokens, _, seconds = timed_part(result.out_dir, warmup)
    plan = result.plan
    how = [name for name in ("compile", "cuda_graphs", "grad_checkpoint") if getattr(plan, name)]
    record(tokens_per_second=tokens / seconds, peak_gib=result.ranks[0].peak_gib, how=", ".join(how))


def peer(job_path: str, configurations: list[str], accumulation: int) -> None:
    """In the first of its configurations that is installed."""
    from benchmarks.peers import CONFIGURATIONS, import_peer, measure

    name = next((name for name in configurations if CONFIGURATIONS[name].runs_on("cuda")), configurations[-1])
    import_peer(CONFIGURATIONS[name].modules)
    wait_for_turn()
    job = json.loads(Path(job_path).read_text()) | {"accumulation": accumulation}
    result = measure(job, name)
    tokens = sum(len(row["input_ids"]) for rows in job["steps"][job["warmup"] :] for row in rows)
    how = f"{name}, {result['attention']} attention"
    record(tokens_per_second=tokens / result["seconds"], peak_gib=result["peak_bytes"] / 2**30, how=how)


def profile(options: dict[str, Any], stem: str) -> None:
    """The kernels of a few steps by their time, and the trace for Perfetto."""
    import torch

    from benchmarks.stepping import first_batches, started, step
    from tests import pretend

    activities = [torch.profiler.ProfilerActivity.CPU] if pretend.is_active() else None  # CUPTI has no stand-in.
    wait_for_turn()
    with started(options) as trainer:
        batches = first_batches(trainer, _PROFILED_STEPS)
        for global_batch in batches:  # The same steps, so that their graphs are captured already.
            step(trainer, global_batch)
        torch.cuda.synchronize()
        with torch.profiler.profile(activities=activities) as profiler:
            for global_batch in batches:
                step(trainer, global_batch)
            torch.cuda.synchronize()
    profiler.export_chrome_trace(f"{stem}.json.gz")
    settings = {"sort_by": "self_device_time_total", "row_limit": _PROFILED_KERNELS, "max_name_column_width": 100}
    Path(f"{stem}.txt").write_text(f"{_PROFILED_STEPS} steps\n{profiler.key_averages().table(**settings)}")
    record(files=[f"{Path(stem).name}.{suffix}" for suffix in ("txt", "json.gz")])


def memory(name: str, case: dict[str, Any]) -> None:
    from benchmarks.memory import Case, cells, run_case

    wait_for_turn()
    record(cells=cells(name, Case(**case), run_case(Case(**case), on_gpu=True)))


def generation(model: str, quantize: str, tokens: int) -> None:
    """Transformers takes part only unquantised, since it would need bitsandbytes."""
    import litlora
    from benchmarks import generation

    wait_for_turn()
    llm = litlora.load(model, quantize=quantize)
    speeds = partial(generation.best_speeds, prompt_tokens=tokens, new_tokens=tokens, rounds=1, clock=time.perf_counter)
    if quantize == "none":
        for cells in generation.compare(llm, _BATCH_SIZES, speeds):
            record(cells=cells)
    else:
        for rows in _BATCH_SIZES:
            record(cells=["none", str(rows), f"{speeds([(generation.ours, llm)], rows)[0]:,.1f}", "", ""])


if __name__ == "__main__":
    globals()[sys.argv[1]](**json.loads(sys.argv[2]))
