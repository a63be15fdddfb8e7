"""The table of fast paths (optimised kernels, torch.compile and CUDA graphs), and the choice among them.

A path is used only after its check in `fast_path_checks/` has matched a plain reference on the device.
"""

import gc
import importlib.util
import os
import shutil
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from importlib import metadata
from typing import Any

import torch
from packaging.version import Version

from litlora.errors import OptionError
from litlora.model.config import AttentionConfig
from litlora.model.fast_path_checks import blocks, kernels
from litlora.model.fast_path_checks.case import Case, Failure, on_device
from litlora.model.gpt import GPT
from litlora.ops.kernels import set_use

_ASSUMED_CAPABILITY = (9, 0)
_MAX_REASON_LENGTH = 300


@dataclass(frozen=True)
class FastPath:
    name: str
    check: Callable[[Case], None]  # Raises unless values and gradients match the reference
    fallback: str  # What runs without it, in words. Empty if nothing can
    applies: Callable[[Case], object] = lambda case: True  # Whether the model has a use for it
    devices: tuple[str, ...] = ("cuda",)
    min_capability: tuple[int, int] = (0, 0)
    needs_16_bits: bool = False
    needs_triton: bool = False
    lacks: Callable[[Case], str | None] = lambda case: None  # Any other unmet need, to follow "it needs"
    # Each of the ops' further arguments to `uses` that the check covers
    variants: Callable[[Case], Collection[tuple[Hashable, ...]]] = lambda case: [()]
    undo: Callable[[], None] = lambda: None  # Reverts what its check has switched on in torch
    training_only: bool = False
    on_demand: bool = False  # Its check is slow, so it runs only once a plan wants the path
    opt_out: str = ""  # The flag to suggest when the user asked for the path and can't have it


def _attention_path(
    name: str, fallback: str, applies: Callable[[AttentionConfig, Case], object], **more: Any
) -> FastPath:
    """A model may have heads of several sizes, each of which gets the best kernel that takes it."""

    def lacks(case: Case) -> str | None:
        sizes = " or ".join({str(mixer.head_size) for mixer in case.model.config.attentions})
        limit = "" if name == "efficient_attention" else "of up to 256 "
        return None if kernels.attentions_of(name, case) else f"heads {limit}in multiples of 8, not {sizes}"

    return FastPath(
        name,
        getattr(kernels, name),
        fallback,
        applies=lambda case: any(applies(mixer, case) for mixer in case.model.config.attentions),
        lacks=lacks,
        variants=lambda case: {(case.dtype, mixer.head_size) for mixer in kernels.attentions_of(name, case)},
        **more,
    )


def _fla_lacks(case: Case) -> str | None:
    if max(mixer.key_size for mixer in kernels.delta_nets(case)) > 256:
        return "keys of up to 256"
    if not case.device_present:
        return None
    if not any(Version(found.version) >= Version("0.6.2") for found in metadata.distributions(name="fla-core")):
        return "the fla-core package, 0.6.2 or later: pip install -U fla-core"
    import triton

    # By fla's own guards, earlier ones give wrong gradients on Hopper, and illegal memory accesses on Blackwell.
    too_old = case.capability >= (9, 0) and Version(triton.__version__) < Version("3.7.1")
    return "Triton 3.7.1 or later on this GPU, which comes with a later torch" if too_old else None


def _flash_3_lacks(case: Case) -> str | None:
    installed = case.capability[0] == 9 and importlib.util.find_spec("flash_attn_interface")
    return None if installed else "a Hopper GPU and the flash_attn_interface package"


def _grouped_mm_lacks(case: Case) -> str | None:
    """On other GPUs and in other dtypes, torch's kernel synchronises with the host."""
    return None if case.capability[0] in (9, 10) and case.dtype == torch.bfloat16 else "bfloat16 on Hopper or Blackwell"


def _compiler_lacks(case: Case) -> str | None:
    if case.device.type == "cuda":
        return None if "triton" in case.used else "Triton"
    return None if not case.device_present or shutil.which(os.environ.get("CXX", "c++")) else "a C++ compiler"


def _graphs_lack(case: Case) -> str | None:
    """The reference ops read segment and expert sizes on the host, which a graph would freeze at its capture."""
    if not all(kernels.attention_kernel(mixer, case.used) for mixer in case.model.config.attentions):
        return "an attention kernel for packed batches"
    return "the experts' Triton kernels" if case.model.config.experts and "experts_triton" not in case.used else None


def _eight_bit_path(kind: str, capability: tuple[int, int]) -> FastPath:
    return FastPath(
        kind,
        kernels.eight_bit_matmul,
        "",
        # A CPU runs the reference.
        applies=lambda case: case.model.dtypes.matmul == kind and case.device.type != "cpu",
        min_capability=capability,
        needs_16_bits=True,
        needs_triton=True,
        variants=lambda case: [(case.dtype,)],
        opt_out="--matmul exact",
    )


# A path may depend on earlier ones. Before compute capability 8.0, Triton's matmuls don't use the tensor cores.
_PATHS = (
    FastPath("triton", kernels.triton_launcher, "torch's own kernels, uncompiled"),
    _attention_path(
        "flash_attention",
        "the memory-efficient kernel",
        lambda mixer, case: not mixer.score_cap,
        min_capability=(8, 0),
        needs_16_bits=True,
    ),
    FastPath(
        "flash_attention_3",
        kernels.flash_attention_3,
        "FlashAttention 2",
        applies=lambda case: "flash_attention" in case.used,
        lacks=_flash_3_lacks,
        undo=kernels.restore_flash_attention_2,
    ),
    _attention_path(
        "efficient_attention",
        "torch's attention on one example at a time",
        lambda mixer, case: not mixer.score_cap and not kernels.attention_kernel(mixer, case.used),
        training_only=True,
    ),
    _attention_path(
        "capped_attention",
        "tiled matmuls",
        lambda mixer, case: mixer.score_cap,
        min_capability=(8, 0),
        needs_16_bits=True,
        needs_triton=True,
    ),
    FastPath(
        "delta_rule",
        kernels.delta_rule,
        "the scan from torch's matmuls",
        applies=kernels.delta_nets,
        min_capability=(8, 0),
        needs_16_bits=True,
        needs_triton=True,
        lacks=_fla_lacks,
        variants=lambda case: {(case.dtype, mixer.key_size, mixer.value_size) for mixer in kernels.delta_nets(case)},
    ),
    FastPath("cross_entropy", kernels.cross_entropy, "torch's softmax", needs_triton=True),
    FastPath(
        "float32_gradients",
        kernels.float32_gradients,
        "a cast after the matmul",
        applies=lambda case: case.dtype != torch.float32,
        training_only=True,
    ),
    FastPath(
        "dequantise", kernels.dequantise, "torch's own kernels", applies=kernels.quantised_layers, needs_triton=True
    ),
    FastPath(
        "packed_matmul",
        kernels.packed_matmul,
        "dequantised weights for each generated token",
        applies=kernels.quantised_layers,
        needs_triton=True,
    ),
    FastPath("decode", kernels.decode, "torch's own kernels between a generated token's matmuls", needs_triton=True),
    FastPath(
        "decode_attention",
        kernels.decode_attention,
        "torch's attention over the KV cache",
        applies=lambda case: case.model.config.attentions,
        min_capability=(8, 0),
        needs_16_bits=True,
        needs_triton=True,
        variants=lambda case: {(case.dtype, mixer.head_size) for mixer in case.model.config.attentions},
    ),
    _eight_bit_path("int8", (8, 0)),
    _eight_bit_path("fp8", (8, 9)),
    FastPath(
        "experts_triton",
        kernels.experts_triton,
        "one matmul for each expert",
        applies=lambda case: case.model.config.experts,
        min_capability=(8, 0),
        needs_triton=True,
    ),
    FastPath(
        "grouped_mm",
        kernels.grouped_mm,
        "the next best kernel for experts",
        applies=lambda case: case.model.config.experts,
        lacks=_grouped_mm_lacks,
        variants=lambda case: [(case.dtype,)],
    ),
    FastPath(
        "compile",
        blocks.compiled_blocks,
        "the uncompiled model",
        devices=("cpu", "cuda"),
        lacks=_compiler_lacks,
        training_only=True,
        on_demand=True,
        opt_out="--compile auto",
    ),
    FastPath(
        "cuda_graphs",
        blocks.graphed_blocks,
        "eager kernel launches",
        lacks=_graphs_lack,
        training_only=True,
        on_demand=True,
        opt_out="--cuda_graphs auto",
    ),
)
FAST_PATHS = {path.name: path for path in _PATHS}


@dataclass(frozen=True)
class Outcome:
    """Whether one path is used, and if not, why."""

    name: str
    reason: str | None = None  # Why it is not used
    failed: bool = False  # Its check ran and failed, as opposed to an unmet need

    @property
    def used(self) -> bool:
        return self.reason is None


class FastPaths:
    """The paths chosen for one model and device. Every rank must make the same calls, and all get the same choice."""

    def __init__(
        self,
        case: Case,
        say: Callable[[str], None] = lambda line: None,
        gather: Callable[[Outcome], list[Outcome]] = lambda outcome: [outcome],
        training: bool = True,
    ) -> None:
        self._case, self._say, self._gather = replace(case, training=training), say, gather
        self._required: set[str] = set()
        self.outcomes: dict[str, Outcome] = {}  # Of the paths that the model has a use for
        for path in FAST_PATHS.values():
            if (training or not path.training_only) and path.applies(self._current_case()):
                need = _unmet_need(path, self._current_case())
                if need or path.on_demand or not case.device_present:
                    self._decide(path, Outcome(path.name, need and f"it needs {need}"))
                else:
                    self._decide(path, _run_check(path, self._current_case()))

    @classmethod
    def assumed(cls, model: GPT, device_type: str) -> "FastPaths":
        """What a recent device of that type would use. Nothing is run."""
        return cls(Case(model, torch.device(device_type), _ASSUMED_CAPABILITY, device_present=False))

    @property
    def used(self) -> frozenset[str]:
        return frozenset(name for name, outcome in self.outcomes.items() if outcome.used)

    def require(self, names: Collection[str] = ()) -> None:
        """Raise, now or after a later check, if a path that the user asked for (also by --matmul) can't be used."""
        self._required |= {*names, self._case.model.dtypes.matmul}
        for outcome in self.outcomes.values():
            if outcome.name in self._required and not outcome.used:
                opt_out = FAST_PATHS[outcome.name].opt_out
                raise OptionError(f"{outcome.name} was asked for, but {outcome.reason}. Use {opt_out} here.")

    def check_on_demand(self, name: str, **case_fields: int) -> bool:
        """Run the check of an `on_demand` path, with these fields of `Case` changed. Returns whether it is used."""
        if name in self.used:
            case = replace(self._current_case(), **case_fields)  # type: ignore[arg-type]
            self._decide(FAST_PATHS[name], _run_check(FAST_PATHS[name], case))
        return name in self.used

    def record_check(self, name: str, failure: str | None) -> bool:
        """Record the result of a check that the caller ran on the loaded model. Returns whether the path is used."""
        self._decide(FAST_PATHS[name], Outcome(name, failure, failed=failure is not None))
        return name in self.used

    def _current_case(self) -> Case:
        return replace(self._case, used=self.used)

    def _decide(self, path: FastPath, own: Outcome) -> None:
        """Switch the path on only if every rank can use it."""
        outcomes = self._gather(own)
        rank, outcome = next(((rank, other) for rank, other in enumerate(outcomes) if not other.used), (0, own))
        if any(other != outcome for other in outcomes):
            outcome = replace(outcome, reason=f"on rank {rank}, {outcome.reason}")
        self.outcomes[path.name] = outcome
        if self._case.device_present:
            _switch(path, self._current_case(), outcome.used)
            if not outcome.used:
                path.undo()
        if path.name in self._required:
            self.require()
        if outcome.failed and path.fallback:
            self._say(f"Using {path.fallback} in place of {path.name}, because {outcome.reason}.")


def _unmet_need(path: FastPath, case: Case) -> str | None:
    if case.device.type not in path.devices:
        return "a CUDA GPU" + " or a CPU" * ("cpu" in path.devices)
    if case.device.type == "cuda" and case.capability < path.min_capability:
        return "a GPU of compute capability {}.{} or later".format(*path.min_capability)
    if path.needs_16_bits and case.dtype == torch.float32:
        return "a 16-bit precision"
    return "Triton" if path.needs_triton and "triton" not in case.used else path.lacks(case)


def _switch(path: FastPath, case: Case, used: bool) -> None:
    for variant in path.variants(case):
        set_use(path.name, case.device, *variant, used=used)


def _run_check(path: FastPath, case: Case) -> Outcome:
    _switch(path, case, True)  # So that the check goes through the op itself.
    try:
        with torch.inference_mode(False), torch.enable_grad(), on_device(case.device):
            path.check(case)
    except Failure as failure:
        return Outcome(path.name, str(failure), failed=True)
    except Exception as error:  # Compilers, drivers and other people's packages each raise their own kinds.
        return Outcome(path.name, failure_reason(error), failed=True)
    finally:
        _switch(path, case, False)
        if path.on_demand:
            gc.collect()  # A compiled block is in a reference cycle.
    return Outcome(path.name)


def failure_reason(error: BaseException) -> str:
    """The root cause on one line, to follow "because". torch.compile wraps the errors that it meets."""
    while cause := getattr(error, "inner_exception", None) or error.__cause__:
        error = cause
    return f"its check raised {type(error).__name__}: {' '.join(str(error).split())[:_MAX_REASON_LENGTH].rstrip('.')}"
