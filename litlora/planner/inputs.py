"""A run as the planner sees it: options, a model's config and the data's lengths."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from litlora.adapters.setup import lora_config
from litlora.checkpoint.folder import Checkpoint
from litlora.data.batches import count_steps, count_tokens
from litlora.data.examples import Example, Examples, answered, examples_of
from litlora.errors import OptionError
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.gpt import GPT
from litlora.objectives import Objective, objective_of
from litlora.options.objective import USUAL_GENERATIONS, USUAL_NEW_TOKENS
from litlora.options.run import FinetuneOptions, Precision
from litlora.parallel.fabric import Ranks
from litlora.planner.hardware import GIB, Hardware
from litlora.planner.planner import Planner
from litlora.planner.speeds import measure_ranks
from litlora.planner.timing import matmul_flops
from litlora.planner.workload import Workload

_SHORTEST_ADVISED, _ADVISED_COUNTS = 128, (2, 4, 8)
_SAMPLED_PROMPTS = 64
_FLOPS_WORTH_MEASURING = {"cpu": 2e11, "cuda": 1e14}


@dataclass(frozen=True)
class PlanInputs:
    options: FinetuneOptions
    checkpoint: Checkpoint
    train: Examples
    val: Examples | None = None
    assumed: bool = False  # The examples stand in for data that was not given
    tokens: tuple[int, ...] | None = None  # Those whose embeddings train. A plan can count them from the options.

    @classmethod
    def assuming(cls, options: FinetuneOptions, checkpoint: Checkpoint, length: int) -> "PlanInputs":
        """With one global batch of examples of that length in place of data."""
        blank = Examples.blank(options.train.global_batch_size, length, objective_of(options).group_size)
        return cls(options, checkpoint, blank, assumed=True)

    @cached_property
    def objective(self) -> Objective:
        return objective_of(self.options)

    @property
    def max_length(self) -> int:
        return self.options.train.max_seq_length or self.checkpoint.config.context

    @property
    def generations(self) -> int:
        """How many answers are sampled for each row."""
        return (self.options.objective.num_generations or USUAL_GENERATIONS) * (self.objective.data == "prompts")

    @property
    def new_tokens(self) -> int:
        return (self.options.objective.max_new_tokens or USUAL_NEW_TOKENS) * (self.objective.data == "prompts")

    @cached_property
    def workload(self) -> Workload:
        # Under the last two, the same tokens come out differently in different examples.
        differ = self.assumed or self.options.lora_dropout > 0 or self.checkpoint.config.depends_on_length
        if not self.generations:
            return Workload(self.options, self.train, self.val, not differ, self.objective)
        train = replace(self.options.train, epochs=None, max_steps=count_steps(self.train, self.options.train))
        options = replace(self.options, train=train)
        return Workload(options, self._longest_samples(), None, not differ, self.objective, self.new_tokens)

    def _longest_samples(self) -> Examples:
        """For a few steps' prompts, among them the longest of all: answers that each run to their limit."""
        size = min(self.options.train.global_batch_size, self.train.epoch_rows)
        rows = np.linspace(0, self.train.row_count - 1, size * max(1, _SAMPLED_PROMPTS // size)).astype(int)
        longest = max((split for split in (self.train, self.val) if split is not None), key=lambda s: s.lengths.max())
        places = [(longest, int(longest.lengths.argmax())), *((self.train, row) for row in rows[1:])]

        def group(examples: Examples, row: int) -> list[Example]:
            prompt = examples.tokens[examples.span(row)][:-1].tolist()
            length = 1 if self.assumed else min(self.new_tokens, self.max_length - len(prompt))
            return [answered(prompt, [number] * length) for number in range(self.generations)]

        return examples_of(itertools.starmap(group, places))

    @property
    def lora(self) -> LoRAConfig:
        if self.options.method == "full":
            return LoRAConfig(every_weight=True)
        return lora_config(self.options, self.checkpoint, self.tokens)

    def empty_model(self, precision: Precision) -> GPT:
        return self.checkpoint.empty_model(self.lora, Dtypes.of(precision, self.options.matmul), self.options.quantize)

    def measured(self, hardware: Hardware, precision: Precision, ranks: Ranks) -> Hardware:
        """With the ranks' speeds. Every rank must call this. A run of a few seconds makes do with assumed ones."""
        model = self.empty_model(precision)
        if not self.is_worth_measuring(model, hardware.device_type):
            return hardware
        speeds = measure_ranks(model, ranks, hardware.nodes, hardware.speeds_for(model.dtypes.weights))
        return replace(hardware, speeds=speeds)

    def is_worth_measuring(self, model: GPT, device_type: str) -> bool:
        flops = count_tokens(self.workload.train, self.workload.options.train) * matmul_flops(model.blocks)
        return flops > _FLOPS_WORTH_MEASURING["cuda" if device_type == "cuda" else "cpu"]

    def planner(self, precision: Precision, hardware: Hardware) -> Planner:
        model = self.empty_model(precision)
        if self.objective.uses_reference and self.options.initial_adapter:  # Each rank keeps a copy of that adapter.
            copies = (layer.frozen_adapter({}).cast or () for layer in model.adapted_layers().values())
            hardware = replace(hardware, used_bytes=hardware.used_bytes + sum(t.nbytes for ab in copies for t in ab))
        return Planner(model, precision, self.workload, hardware)

    def fitting_planner(self, precision: Precision, hardware: Hardware) -> Planner:
        """Raises an error that says what would fit, if no plan does."""
        planner = self.planner(precision, hardware)
        if planner.fits():
            return planner
        longest = planner.workload.longest
        limited = hardware.limit_bytes == (self.options.memory_limit or 0) * GIB
        remedies = [*self._remedies(precision, hardware, longest), *["a higher --memory_limit"] * limited]
        advice = f"It would fit with {', or with '.join(remedies)}." if remedies else "Choose a smaller model."
        unit = "pairs" if self.objective.group_size == 2 else "examples"
        examples = f"For {unit} of up to {longest:,} tokens" if self.train.lengths.max() > 2 else "Whatever the data"
        raise OptionError(
            f"This run does not fit in memory. {examples}, each device needs {planner.needed_gib():.2f} GiB and has "
            f"{hardware.limit_bytes / GIB:.2f} GiB{' (memory_limit)' * limited}. {advice}"
        )

    def _remedies(self, precision: Precision, hardware: Hardware, longest: int) -> Iterator[str]:
        def fits(inputs: PlanInputs = self, precision: Precision = precision, hardware: Hardware = hardware) -> bool:
            with contextlib.suppress(OptionError):  # Such as quantising what is quantised already
                return inputs.planner(precision, hardware).fits()
            return False

        def changed(**values: Any) -> PlanInputs:
            return replace(self, options=replace(self.options, **values))

        for name, value in (("grad_checkpoint", "auto"), ("wrap_policy", "auto"), ("quantize", "nf4")):
            with contextlib.suppress(OptionError):
                if getattr(self.options, name) != value and fits(changed(**{name: value})):
                    yield f"--{name} {value}"
        if precision == "32-true" and fits(precision="bf16-true"):
            yield "--precision bf16-true"
        if self.options.method == "full" and not self.options.random_weights:
            if fits(changed(method="lora")):
                yield "finetune_lora"
            elif fits(changed(method="lora", quantize="nf4")):
                yield "finetune_lora --quantize nf4"
        if hardware.device_type == "cuda":  # On other devices, more ranks would share the same memory.
            yield from itertools.islice((flags for flags, more in _larger(hardware) if fits(hardware=more)), 1)
        elif hardware.nodes == 1 < hardware.ranks and self.options.memory_limit is None:
            pooled = hardware.used_bytes + hardware.ranks * (hardware.limit_bytes - hardware.used_bytes)
            if fits(hardware=replace(hardware, ranks=1, limit_bytes=pooled)):
                yield "--devices 1"
        length = 1 << (longest - 1).bit_length()
        while (length := length // 2) >= _SHORTEST_ADVISED:
            if fits(PlanInputs.assuming(self.options, self.checkpoint, length)):
                yield f"--train.max_seq_length {length}"
                break


def _larger(hardware: Hardware) -> Iterator[tuple[str, Hardware]]:
    """More GPUs in each machine, and then more machines, with the flags that ask for them."""
    per_node = hardware.ranks // hardware.nodes
    for count in _ADVISED_COUNTS:
        if count > per_node:
            yield f"--devices {count}", replace(hardware, ranks=count * hardware.nodes)
    per_node = max(per_node, _ADVISED_COUNTS[-1])
    for nodes in _ADVISED_COUNTS:
        if nodes > hardware.nodes:
            yield f"--devices {per_node} --num_nodes {nodes}", replace(hardware, ranks=per_node * nodes, nodes=nodes)
