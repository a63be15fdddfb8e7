"""What `litlora doctor` checks."""

import contextlib
import os
import shlex
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist

from litlora.checkpoint.folder import Checkpoint
from litlora.checkpoint.hub import Source
from litlora.commands.terminal import warn
from litlora.errors import OptionError
from litlora.families import FAMILIES
from litlora.model.config import DeltaNetConfig, Dtypes, ExpertsConfig, LoRAConfig
from litlora.model.fast_paths import FAST_PATHS, Case, FastPaths, Outcome
from litlora.parallel.devices import Devices, release_memory
from litlora.parallel.fabric import Ranks, all_gather
from litlora.parallel.gpus import Driver, usable_gpus
from litlora.parallel.launch import Report, launch
from litlora.parallel.watchdog import Watchdog
from litlora.planner.hardware import GIB, free_bytes, native_precision
from litlora.train.memory import configure_allocator

_HANG_SECONDS = 120
_COLLECTIVE_MIB, _REPEATS = {"cuda": 128, "cpu": 16}, 5
_SMALL_LLAMA = {"vocab_size": 4096, "hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 2}
_SMALL_LLAMA |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_LORA = LoRAConfig(frozenset({"query", "key", "value", "projection", "gate", "up", "down"}), rank=16, alpha=16)


@dataclass(frozen=True)
class Check:
    """`unused` is of no use on this machine, `warning` makes runs slower, and `broken` makes them fail."""

    name: str
    status: Literal["ok", "unused", "warning", "broken"]
    reason: str

    @property
    def ok(self) -> bool:
        return self.status in ("ok", "unused")


def small_models() -> list[Checkpoint]:
    """A Llama, and the same with each feature that has kernels of its own."""
    llama = FAMILIES["llama"].gpt_config(_SMALL_LLAMA)
    block, (attention,) = llama.blocks[0], llama.attentions
    mixers = replace(attention, score_cap=50.0), replace(attention, head_size=512), DeltaNetConfig(2, 4, 128, 128, 4)
    blocks = [*(replace(block, mixer=mixer) for mixer in mixers), replace(block, experts=ExpertsConfig(4, 2, 256))]
    configs = [llama, *(replace(llama, blocks=(other,)) for other in blocks)]
    return [Checkpoint(Source(Path()), "llama", config, None) for config in configs]


def driver() -> Check:
    found = Driver.read()
    if found.mismatched:
        return Check("driver", "warning", "its libraries and its kernel module are of different versions")
    if found.version is None:
        return Check("driver", "unused", "no NVIDIA driver was found")
    gpus = [
        f"{n} x {gpu.name} (compute capability {gpu.capability[0]}.{gpu.capability[1]})"
        for gpu, n in Counter(found.gpus).items()
    ]
    return Check("driver", "ok", ", ".join([f"NVIDIA {found.version}", *gpus]))


def torch_build(needs_gpus: bool) -> Check:
    count, fault = usable_gpus()
    if fault:
        return Check("torch", "broken" if needs_gpus else "warning", fault.strip())
    built = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    gpus = f"for {built}, and can use {count} GPU{'s' * (count != 1)}"
    return Check(
        "torch", "ok", f"{torch.__version__}, built {gpus if torch.backends.cuda.is_built() else 'without CUDA'}"
    )


def c_compiler() -> Check:
    """It is chosen as Triton chooses it, and has to build what Triton builds: a library against Python's headers."""
    command = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    remedy = "Triton and compiling need one with Python's headers, as from `apt install build-essential python3-dev`"
    if command is None:
        return Check("C compiler", "warning", f"neither gcc nor clang was found. {remedy}")
    try:
        with tempfile.TemporaryDirectory(prefix="litlora-") as folder:
            Path(folder, "check.c").write_text("#include <Python.h>\n")
            flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "check.c"]
            _, version = (
                subprocess.run([*shlex.split(command), *more], cwd=folder, capture_output=True, text=True, check=True)
                for more in (flags, ["--version"])
            )
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        said = getattr(error, "stderr", None) or error
        return Check("C compiler", "warning", f"{command} does not work ({_first_line(said)}). {remedy}")
    return Check("C compiler", "ok", _first_line(version.stdout))


def collectives(devices: Devices) -> list[Check]:
    if devices.ranks == 1:
        return [Check("collectives", "unused", "one device needs no all-reduce or all-gather")]
    try:
        if devices.launcher:
            return _collectives(devices, lambda hang: warn(f"Error: {hang}"))
        release_memory()
        return launch(_collectives, devices, devices.count, devices.type, lambda event: None)
    except RuntimeError as error:  # Ours and those of torch.distributed
        remedy = " NCCL_DEBUG=INFO shows more, and NCCL_P2P_DISABLE=1 avoids faulty links." * (devices.type == "cuda")
        return [Check("collectives", "broken", f"{_first_line(error)}.{remedy}")]


def device(devices: Devices) -> Check:
    first = torch.device(devices.type)
    try:
        ones = torch.ones(64, 64, dtype=Dtypes.of(native_precision(first)).weights, device=first)
        if not bool((ones @ ones == 64).all()):
            return Check("device", "broken", f"a matmul on {first} gave wrong values")
        free = free_bytes(first, 1) / GIB
    except RuntimeError as error:
        return Check("device", "broken", f"a matmul on {first} failed: {_first_line(error)}")
    name = torch.cuda.get_device_name() if first.type == "cuda" else first.type
    if first.type == "cpu":
        name += f", {torch.get_num_threads()} thread{'s' * (torch.get_num_threads() != 1)}"
    return Check("device", "ok", f"{name}, {free:.1f} GiB free")


def model(checkpoint: Checkpoint, devices: Devices) -> Check:
    """Without its name, which may be private."""
    config, precision = checkpoint.config, native_precision(torch.device(devices.type))
    heads = dict.fromkeys(f"{mixer.heads} heads of {mixer.head_size}" for mixer in config.attentions)
    shape = ", ".join([f"width {config.width}", *heads, f"vocabulary {config.vocab_size:,}"])
    dtype = str(Dtypes.of(precision).weights).removeprefix("torch.")
    return Check("model", "ok", f"{checkpoint.model_type}, {shape}, in {dtype}")


def fast_paths(checkpoints: list[Checkpoint], devices: Devices) -> list[Check]:
    """On the first device: those of a run with the defaults, and on a GPU those of other formats and architectures."""
    first, checkpoint = torch.device(devices.type), checkpoints[0]

    def paths_of(checkpoint: Checkpoint, matmul: str = "exact", quantize: str | None = None) -> FastPaths:
        dtypes = Dtypes.of(native_precision(first), matmul)
        return FastPaths(Case.on(first, checkpoint.empty_model(_LORA, dtypes, quantize)))

    paths = paths_of(checkpoint)
    compiled = paths.check_on_demand("compile", compiled=True, cast_adapters=True)
    paths.check_on_demand("cuda_graphs", compiled=compiled, cast_adapters=True)
    others = []
    if first.type == "cuda":
        others += [paths_of(other) for other in checkpoints[1:]]
        for matmul, quantize in (("exact", "nf4"), ("int8", None), ("fp8", None)):
            with contextlib.suppress(OptionError):  # A run would refuse that format for this model too.
                others.append(paths_of(checkpoint, matmul, quantize))
    outcomes = paths.outcomes
    for name, outcome in (item for other in others for item in other.outcomes.items()):
        if name not in outcomes or (outcome.failed and not outcomes[name].failed):
            outcomes[name] = outcome
    return [_of_path(outcomes[name], path.fallback) for name, path in FAST_PATHS.items() if name in outcomes]


def allocator(devices: Devices) -> list[Check]:
    if devices.type != "cuda":
        return []
    complaints: list[str] = []
    with configure_allocator(None, torch.device("cuda", torch.cuda.current_device()), complaints.append):
        if complaints:
            return [Check("allocator", "warning", complaints[0])]
    return [Check("allocator", "ok", "expandable segments work")]


def _of_path(outcome: Outcome, fallback: str) -> Check:
    if outcome.reason is None:
        return Check(outcome.name, "ok", "passed its check")
    if not outcome.failed:
        return Check(outcome.name, "unused", outcome.reason)
    return Check(outcome.name, "warning", outcome.reason + f". Runs use {fallback}" * bool(fallback))


def _first_line(text: object) -> str:
    return str(text).strip().partition("\n")[0].rstrip(".")


def _collectives(devices: Devices, report: Report) -> list[Check]:
    ranks = Ranks(devices)
    with Watchdog(ranks.count, _HANG_SECONDS, report):
        ranks.connect()
        return _time_collectives(ranks)


def _time_collectives(ranks: Ranks) -> list[Check]:
    """Bus bandwidth is what crosses each rank's link, which does not grow with their number."""
    count, mebibytes = ranks.count, _COLLECTIVE_MIB[ranks.device.type]
    shard = torch.full((mebibytes * 2**20 // (4 * count),), ranks.index + 1.0, device=ranks.device)
    full, values = shard.repeat(count), torch.arange(1.0, count + 1, device=ranks.device)
    among = f"{count} ranks over {dist.get_backend()}"

    def check(name: str, run: Callable[[], object], expected: torch.Tensor, crossings: int) -> Check:
        run()
        if not all(ranks.gather(bool((full.view(count, -1) == expected).all()))):
            return Check(name, "broken", f"it gave wrong values on {among}")
        start = time.perf_counter()
        for _ in range(_REPEATS):
            run()
        ranks.wait_for_device()
        seconds = max(ranks.gather(time.perf_counter() - start)) / _REPEATS
        speed = crossings * (count - 1) * shard.nbytes / seconds
        return Check(name, "ok", f"{speed / 1e9:.3g} GB/s bus bandwidth, {mebibytes} MiB, {among}")

    return [
        check("all-reduce", lambda: dist.all_reduce(full), values.sum(), crossings=2),
        check("all-gather", lambda: all_gather(full, shard), values[:, None], crossings=1),
    ]
