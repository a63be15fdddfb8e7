"""What decides a run's result: the model, the tokens, and the options that do more than change its cost."""

import dataclasses
import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.data.examples import Examples
from litlora.data.prepare import TemplateState
from litlora.files import read_json
from litlora.options.parser import group_values
from litlora.options.run import USUAL_ADAMW_RATE, FinetuneOptions, OptimizerOptions

# Options and groups that may change when a run is resumed. All others may not, so a new option is safe by default.
_MAY_CHANGE = frozenset(
    {
        *("out_dir", "resume", "logger_name", "log", "eval"),
        *("accelerator", "devices", "num_nodes", "wrap_policy", "optimize", "memory_limit"),
        *("grad_checkpoint", "compile", "cuda_graphs", "train.micro_batch_size"),
        *("train.max_time", "train.save_interval", "train.keep_checkpoints", "train.log_interval"),
        "train.hang_timeout",
        "checkpoint_dir",  # The model is compared by its content.
    }
)
# These may change as long as the tokens stay the same.
_SEEN_IN_THE_TOKENS = frozenset({"data", "train.max_seq_length"})
_NOT_SEEN_IN_THE_TOKENS = ("data.seed", "data.weights")  # They order the rows.
_READ_DIFFERENTLY = (
    "litlora 0.2 began the run, and tokenised some kinds of row differently (if the files are unchanged, finish "
    "it with litlora 0.2.0, or start a new run from its newest step-* folder with --initial_adapter)"
)
_IGNORED_CONFIG_KEYS = ("_name_or_path", "transformers_version", "use_cache")


@dataclass(frozen=True)
class Identity:
    options: dict[str, Any]  # By dotted name
    config: dict[str, Any]  # The model's config.json
    weights: str
    train: str
    val: str
    # Inputs from outside the options: the chat template, and the dates that it printed. litlora 0.2 kept neither.
    outside: dict[str, Any] | None = None
    # The options whose values `optimizer.lr: auto` chose. A resumed run that leaves them open takes them from here.
    chosen: list[str] = dataclasses.field(default_factory=list)

    def __post_init__(self) -> None:
        if "optimizer.name" not in self.options:  # Before there was a choice, it was AdamW, by default at one rate.
            object.__setattr__(self, "options", self.options | {"optimizer.name": "adamw"})
            if self.options.get("optimizer.lr") == USUAL_ADAMW_RATE:
                object.__setattr__(self, "chosen", ["optimizer.lr", "optimizer.name"])

    @classmethod
    def of(
        cls,
        options: FinetuneOptions,
        checkpoint: WeightedCheckpoint,
        train: Examples,
        val: Examples | None,
        outside: TemplateState | None = None,
    ) -> "Identity":
        config = read_json(checkpoint.source.folder / "config.json")
        config = {key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS}
        kept = {"template": outside.template, "times": outside.times} if outside else None
        return cls(_flat(options), config, checkpoint.digest, _describe(train), _describe(val), kept)

    def has_tokens(self, train: Examples, val: Examples | None) -> bool:
        return (self.train, self.val) == (_describe(train), _describe(val))

    def with_precision(self, precision: str) -> "Identity":
        return dataclasses.replace(self, options=self.options | {"precision": precision})

    def as_chosen(self, given: OptimizerOptions) -> "Identity":
        """Noting which of the optimizer's options the user left open."""
        chosen = ["optimizer.lr", *["optimizer.name"] * (given.name is None)] if given.lr == "auto" else []
        return dataclasses.replace(self, chosen=chosen)

    def continuing(self, saved: "Identity", options: FinetuneOptions) -> tuple["Identity", FinetuneOptions]:
        """This run and its options, with what the saved run chose. Another machine or release might differ."""
        kept = {name: saved.options[name] for name in ("precision", "optimizer.name", "optimizer.lr")}
        optimizer = dataclasses.replace(options.optimizer, name=kept["optimizer.name"], lr=kept["optimizer.lr"])
        options = dataclasses.replace(options, precision=kept["precision"], optimizer=optimizer)
        return dataclasses.replace(self, options=self.options | kept), options

    def differences(self, saved: "Identity") -> list[str]:
        """The reasons why this run can't resume the saved one."""
        before = _flat(FinetuneOptions("any")) | saved.options  # An option newer than the run had its default.
        if self.options["precision"] is None:  # Unset, it is whatever the run began with.
            before["precision"] = None
        before |= {name: self.options[name] for name in self.chosen if name in saved.chosen}
        changed = _changes(before, self.options, [*self.options, "grid"])  # Only a sweep has a grid.
        found = [text for name, text in changed.items() if not _within(name, _MAY_CHANGE | _SEEN_IN_THE_TOKENS)]
        keys = sorted(saved.config.keys() | self.config.keys())
        found += [f"the model's {text}" for text in _changes(saved.config, self.config, keys).values()]
        if self.weights != saved.weights:
            found.append(f"the weights are not those that {saved.options['checkpoint_dir']} held")
        splits = {"training": (saved.train, self.train), "validation": (saved.val, self.val)}
        if data := [f"the {name} data was {old} and is {new}" for name, (old, new) in splits.items() if old != new]:
            found += data + [text for name, text in changed.items() if _within(name, _SEEN_IN_THE_TOKENS)]
            if saved.outside is None and self.outside is not None:
                found.append(_READ_DIFFERENTLY)
        return found


def _within(name: str, names: frozenset[str]) -> bool:
    return (name in names or name.partition(".")[0] in names) and name not in _NOT_SEEN_IN_THE_TOKENS


def _changes(old: dict[str, Any], new: dict[str, Any], names: Iterable[str]) -> dict[str, str]:
    return {
        name: f"{name} was {_shown(old.get(name))} and is {_shown(new.get(name))}"
        for name in names
        if old.get(name) != new.get(name)
    }


def _shown(value: Any) -> str:
    return "unset" if value is None else f"{json.dumps(value):.200}"


def _flat(options: FinetuneOptions) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in vars(options).items():
        if dataclasses.is_dataclass(value):
            flat |= {f"{name}.{key}": item for key, item in group_values(value).items()}
        elif name != "access_token":
            flat[name] = value
    # By name alone, so that a run resumes once a reward's file has been corrected or moved.
    flat["objective.rewards"] = [each.rpartition(":")[2] for each in options.objective.rewards or ()] or None
    return json.loads(json.dumps(flat))  # As it will be read back: tuples become lists.


def _describe(examples: Examples | None) -> str:
    if examples is None:
        return "absent"
    digest = hashlib.sha256()
    for array in (examples.tokens, examples.trained, examples.example_bounds, examples.row_bounds, examples.values):
        digest.update(array.data)
    return f"{examples.row_count} rows of {len(examples.tokens)} tokens (digest {digest.hexdigest()[:16]})"
