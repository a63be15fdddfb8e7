"""The options of a fine-tuning run. Flags, recipe keys, Python arguments and `--help` all derive from these."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Literal, NoReturn

from litlora.errors import OptionError, require_positive, require_range
from litlora.options.data import DataOptions
from litlora.options.objective import ObjectiveOptions

Precision = Literal["bf16-true", "bf16-mixed", "16-true", "16-mixed", "32-true"]
WrapPolicy = Literal["block", "frozen_linear", "ignored_states", "none", "pipeline"]
Quantize = Literal["nf4", "int8", "bnb.nf4", "bnb.nf4-dq", "bnb.int8-training"]
Method = Literal["lora", "full"]
OptimizerName = Literal["spectral", "adamw"]
Accelerator = Literal["auto", "cuda", "mps", "cpu"]

_ONLY_FOR_LORA = ("quantize", "matmul", "new_tokens", "initial_adapter")  # And every option that begins with lora_
_ONLY_FOR_FULL = ("random_weights",)
USUAL_ADAMW_RATE = 2e-4  # Of a run that is set up for AdamW and names no rate
_TUNED_FOR_ADAMW = ("optimizer.class_path", "optimizer.weight_decay", "optimizer.betas", "optimizer.eps")


@dataclass(frozen=True)
class TrainOptions:
    """The batch size, the length of the run, the learning rate schedule and checkpoints."""

    global_batch_size: int = 16
    """Rows, pairs or prompts per optimizer step, over all devices. Gradient accumulation follows from it."""
    micro_batch_size: int | None = None
    """The most examples or pairs in one micro-batch. It changes memory, speed and the amount of gradient
    accumulation, never the result. Default: chosen to fit the memory."""
    epochs: int | float | None = None
    """How many times to go through the data, such as 2 or 0.5. Default: 1, or as many as `train.max_steps` needs."""
    max_steps: int | None = None
    """Stop after this many optimizer steps."""
    max_time: float | None = None
    """Stop and save after this many seconds of training. A resumed run gets as many again."""
    max_seq_length: int | None = None
    """The most tokens in one example. Default: the model's context length."""
    lr_schedule: Literal["cosine", "linear", "constant"] = "cosine"
    """How the learning rate falls after the warm-up."""
    lr_warmup_steps: int | None = None
    """Steps of learning rate warm-up. Default: by `train.lr_warmup_fraction`."""
    lr_warmup_fraction: float | None = None
    """The warm-up as a fraction of the run's steps, rounded up (the warm-up ratio). Default: 0.05."""
    min_lr: float = 0.0
    """The learning rate that a cosine or linear schedule falls towards."""
    max_norm: float | None = 1.0
    """Clip the gradient to this norm. `null` turns clipping off."""
    save_interval: int | None = None
    """Steps between checkpoints. Default: one checkpoint every 10 minutes."""
    keep_checkpoints: int | None = None
    """Keep this many of the newest checkpoints, and the best one. Default: 3, and also every adapter that
    `train.save_interval` saved."""
    hang_timeout: float | None = 600.0
    """End a run on several devices when no rank has made progress for this many seconds. `null` waits for ever."""
    log_interval: int | None = None
    """Micro-batches between log lines, which are printed at the end of a step. Default: at most one line a second."""

    def __post_init__(self) -> None:
        counts = ("global_batch_size", "micro_batch_size", "epochs", "max_steps", "save_interval", "log_interval")
        for name in (*counts, "keep_checkpoints", "hang_timeout", "max_time", "max_norm"):
            require_positive(f"train.{name}", getattr(self, name))
        require_range("train.max_seq_length", self.max_seq_length, 2)
        require_range("train.lr_warmup_steps", self.lr_warmup_steps, 0)
        require_range("train.min_lr", self.min_lr, 0)
        if self.lr_warmup_fraction is not None:
            if not 0 <= self.lr_warmup_fraction <= 1:
                raise OptionError(f"train.lr_warmup_fraction is {self.lr_warmup_fraction}, but must be from 0 to 1.")
            if self.lr_warmup_steps is not None:
                raise OptionError("train.lr_warmup_steps and train.lr_warmup_fraction both set the warm-up. Give one.")
        if self.min_lr and self.lr_schedule == "constant":
            raise OptionError("A constant train.lr_schedule never falls to train.min_lr. Set train.min_lr to 0.")


@dataclass(frozen=True)
class EvalOptions:
    """Validation."""

    interval: int | None = None
    """Steps between validations. Default: a tenth of the run."""
    max_iters: int | None = None
    """The most global batches that a validation during training reads. Default: as many as keep validation to a tenth
    of the run."""
    patience: int | None = None
    """Early stopping: stop after this many validations without a better loss, and keep the best adapter. Default:
    off."""
    initial_validation: bool = True
    """Validate before the first step."""
    final_validation: bool = True
    """Validate after the last step."""
    max_new_tokens: int = 0
    """If above 0, each validation also prints an answer of up to this many tokens."""
    evaluate_example: Literal["first", "random"] | int = "first"
    """The validation example that is answered: `first`, `random` or its index from 0."""
    samples: int = 3
    """How many prompts report.html shows with their answers before and after training. 0 skips them."""

    def __post_init__(self) -> None:
        require_positive("eval.interval", self.interval)
        require_positive("eval.max_iters", self.max_iters)
        require_positive("eval.patience", self.patience)
        require_range("eval.samples", self.samples, 0)
        require_range("eval.max_new_tokens", self.max_new_tokens, 0)
        if isinstance(self.evaluate_example, int):
            require_range("eval.evaluate_example", self.evaluate_example, 0)


@dataclass(frozen=True)
class LogOptions:
    """Names in wandb and mlflow."""

    project: str | None = None
    """wandb's project, or mlflow's experiment. Default: `litlora`."""
    run: str | None = None
    """The run's name. Default: the logger chooses one."""
    group: str | None = None
    """wandb's group of runs."""


@dataclass(frozen=True)
class OptimizerOptions:
    """The optimizer and its learning rate."""

    name: OptimizerName | None = None
    """`spectral` trains adapters in fewer steps, at far higher rates than AdamW's. Default: `spectral`, but `adamw` if
    `optimizer.lr` is a number, and for full fine-tuning. With no name and no rate, any other `optimizer.*` option or a
    `train.min_lr` means AdamW, in supervised training at 2e-4."""
    lr: float | Literal["auto"] = "auto"
    """The peak learning rate. `auto` derives it from the frozen weights' scale, the LoRA rank and the run's length. For
    `finetune_full` it is 2e-5, or 3e-4 from random weights."""
    weight_decay: float = 0.0
    """Decoupled weight decay of the adapters, or in full fine-tuning of every matrix. Norms and biases get none. Each
    step shrinks them by this times the learning rate."""
    betas: tuple[float, float] = (0.9, 0.999)
    """Decay rates of the gradient's first and second moments."""
    eps: float = 1e-8
    """AdamW's epsilon, which is added to the denominator."""

    def __post_init__(self) -> None:
        if self.lr != "auto":
            require_range("optimizer.lr", self.lr, 0)
        require_range("optimizer.weight_decay", self.weight_decay, 0)
        require_positive("optimizer.eps", self.eps)
        for beta in self.betas:
            require_range("optimizer.betas", beta, 0, below=1)


@dataclass(frozen=True)
class FinetuneOptions:
    """The model, and how it is trained."""

    checkpoint_dir: str = ""
    """The model: a Hugging Face folder, a hub id, or `checkpoints/org/name`, which is downloaded there if absent."""
    method: Method = "lora"
    """LoRA or full fine-tuning. `finetune_lora` and `finetune_full` set it themselves, so it is for recipes, `plan` and
    `inspect_data`."""
    random_weights: bool = False
    """Start from random weights. Only the model's config and tokenizer are read."""
    out_dir: str = "out/finetune/lora"
    """Where the run is written. If it holds a run already, the new one goes to `run-2` inside it, and so on."""
    resume: bool = False
    """Continue the latest run of `out_dir` from its last checkpoint, or start one if there is none."""
    accelerator: Accelerator = "auto"
    """`auto` tries CUDA, then Apple's MPS, then the CPU."""
    devices: int | Literal["auto"] = 1
    """The number of GPUs (or CPU processes) on each machine. `auto` or -1 takes every GPU."""
    num_nodes: int = 1
    """The number of machines, each with `devices` processes, which `torchrun` or SLURM's `srun` must start."""
    wrap_policy: Literal["auto", WrapPolicy] = "auto"
    """How the model is split over the devices. `none` replicates it, as DDP does, `pipeline` gives each device a run of
    layers, and the others shard it with FSDP. `auto` takes the fastest that fits."""
    optimize: Literal["runtime", "memory"] = "runtime"
    """What every `auto` aims for: the fastest plan that fits, or the least memory without offloading weights to the
    CPU."""
    memory_limit: float | None = None
    """GiB per device that the run must stay under. Default: the free memory."""
    precision: Precision | None = None
    """Default: bfloat16 where it is native; else float16 on a GPU, unless the model overflows it; else float32."""
    quantize: Literal["none", Quantize] | None = None
    """Store the frozen weights of the layers in 4 bits (`nf4`, as in QLoRA) or in 8. A checkpoint that is quantised
    already needs no flag."""
    matmul: Literal["exact", "int8", "fp8"] = "exact"
    """`int8` and `fp8` store and multiply the frozen weights of the layers in 8 bits: half the memory, and a result
    that is close to `exact` but not equal."""
    grad_checkpoint: Literal["auto"] | bool = "auto"
    """Activation checkpointing (gradient checkpointing): recompute activations in the backward pass to save memory.
    `auto` applies it to as few layers as each micro-batch needs."""
    compile: Literal["auto"] | bool = "auto"
    """Compile the layers with `torch.compile`. `auto` does so if the run is long enough to gain from it. If the
    start-up check fails, `true` is an error, and `auto` says so in one line and runs uncompiled."""
    cuda_graphs: Literal["auto"] | bool = "auto"
    """Replay each micro-batch as a CUDA graph. `auto` does so where it can, unless micro-batches are too large to gain
    from it. If the start-up check fails, `true` is an error, and `auto` says so in one line and runs without graphs."""
    lora_r: int = 16
    """The LoRA rank. Adapter size and optimizer memory grow in proportion."""
    lora_alpha: float | None = None
    """An adapter's output is scaled by `lora_alpha / lora_r`. Default: the same as `lora_r`."""
    lora_dropout: float = 0.0
    """Dropout on each adapter's input."""
    lora_query: bool = True
    """Adapt attention's query projection."""
    lora_key: bool = True
    """Adapt attention's key projection."""
    lora_value: bool = True
    """Adapt attention's value projection."""
    lora_projection: bool = True
    """Adapt attention's output projection."""
    lora_mlp: bool = True
    """Adapt the MLP's linear layers."""
    lora_head: bool = False
    """Adapt the output head. A tied embedding stays as it is."""
    lora_target_modules: str | list[str] | None = None
    """Adapt these modules instead, as in PEFT: names such as `q_proj,v_proj`, a regular expression or `all-linear`."""
    lora_layers: int | None = None
    """Adapt only the last N layers, and stop the backward pass there. Default: all."""
    lora_rslora: bool = False
    """Scale by `lora_alpha / sqrt(lora_r)` (rsLoRA), which helps at a high LoRA rank."""
    lora_dora: bool = False
    """DoRA: also train the magnitude of each row of an adapted weight. It costs time and activation memory."""
    new_tokens: list[str] | None = None
    """Texts that become one token each, as in '["<a>", "</a>"]'. Their rows of the embedding and head are trained."""
    initial_adapter: str | None = None
    """The folder of a run or a PEFT adapter to start from. It sets the LoRA rank, the scale and the adapted layers, and
    also `quantize` and the prompt format unless you give them."""
    data: DataOptions = field(default_factory=DataOptions)
    objective: ObjectiveOptions = field(default_factory=ObjectiveOptions)
    train: TrainOptions = field(default_factory=TrainOptions)
    eval: EvalOptions = field(default_factory=EvalOptions)
    optimizer: OptimizerOptions = field(default_factory=OptimizerOptions)
    log: LogOptions = field(default_factory=LogOptions)
    logger_name: Literal["csv", "tensorboard", "wandb", "mlflow"] = "csv"
    """The logger that writes to `logs/`. Each but `csv` needs the extra of its name, as in `litlora[wandb]`."""
    seed: int = 1337
    """Seeds the initial weights, the validation split, the order of the data and dropout."""
    access_token: str | None = field(default=None, repr=False)
    """A Hugging Face token for gated models. It is never written anywhere. Default: `HF_TOKEN` or the stored login."""

    def __post_init__(self) -> None:
        if self.quantize == "none":
            object.__setattr__(self, "quantize", None)
        if not self.checkpoint_dir:
            raise OptionError("No model was given. Name a folder or a hub id, or set checkpoint_dir in the recipe.")
        require_devices(self.devices)
        for name in ("num_nodes", "memory_limit", "lora_r", "lora_alpha", "lora_layers"):
            require_positive(name, getattr(self, name))
        require_range("lora_dropout", self.lora_dropout, 0, below=1)
        require_range("seed", self.seed, 0, below=2**63)
        for option in fields(self):
            if not applies(option.name, self.method) and getattr(self, option.name) not in (option.default, []):
                refuse_for(option.name, self.method)
        if self.method == "full" and self.wrap_policy in ("frozen_linear", "ignored_states"):
            raise OptionError(
                f"wrap_policy {self.wrap_policy} needs frozen weights. Use auto, block, pipeline or none."
            )
        if (named := self.lora_target_modules) is not None and not "".join(named).strip(", "):
            raise OptionError("lora_target_modules is empty, so nothing would train. Name modules, or leave it out.")
        if named and self.adapted_parts != FinetuneOptions("any").adapted_parts:
            raise OptionError(
                "lora_target_modules takes the place of lora_query, lora_key, lora_value, lora_projection, lora_mlp "
                "and lora_head. Leave those at their defaults."
            )
        if not self.adapted_parts:
            raise OptionError("Every lora_* target is false, so nothing would train. Set one, such as lora_query.")
        supported = {"wandb": ("project", "run", "group"), "mlflow": ("project", "run")}.get(self.logger_name, ())
        if unused := [name for name, value in vars(self.log).items() if value is not None and name not in supported]:
            raise OptionError(f"logger_name {self.logger_name} has no log.{unused[0]}. Remove it, or log to wandb.")
        if self.optimizer.lr != "auto" and self.train.min_lr > self.optimizer.lr:
            raise OptionError(f"train.min_lr ({self.train.min_lr}) must not exceed optimizer.lr ({self.optimizer.lr}).")
        if self.optimizer_name == "spectral" and self.method == "full":
            raise OptionError(
                "The spectral optimizer trains only adapters. For finetune_full, leave optimizer.name out."
            )
        if self.optimizer_name == "spectral" and self.optimizer.eps != OptimizerOptions.eps:
            raise OptionError("The spectral optimizer has no optimizer.eps. Remove it, or set optimizer.name to adamw.")

    @property
    def optimizer_name(self) -> OptimizerName:
        return self.optimizer.name or ("spectral" if self.optimizer.lr == "auto" and self.method == "lora" else "adamw")

    @property
    def data_seed(self) -> int:
        return self.seed if self.data.seed is None else self.data.seed

    @property
    def adapted_parts(self) -> frozenset[str]:
        chosen = {name: getattr(self, f"lora_{name}") for name in ("query", "key", "value", "projection", "head")}
        chosen |= dict.fromkeys(("gate", "up", "down"), self.lora_mlp)
        return frozenset(name for name, wanted in chosen.items() if wanted)


def applies(name: str, method: str) -> bool:
    return not (name.startswith("lora_") or name in _ONLY_FOR_LORA) if method == "full" else name not in _ONLY_FOR_FULL


def refuse_for(name: str, method: str) -> NoReturn:
    trains, other = ("every weight, in float32", "lora") if method == "full" else ("only adapters", "full")
    raise OptionError(
        f"{name} does not apply to finetune_{method}, which trains {trains}. Remove it, or use finetune_{other}."
    )


def method_defaults(method: str, random_weights: bool = False) -> dict[str, Any]:
    """The defaults of a method that differ from those in the dataclasses."""
    if method != "full":
        return {}
    return {"method": method, "out_dir": "out/finetune/full", "optimizer.lr": 3e-4 if random_weights else 2e-5}


def adamw_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """For settings, by dotted name, that name no optimizer but were chosen for AdamW: they keep it, at its usual rate.

    A weight decay or a lowest rate would mean something else beside the spectral optimizer's far higher rates.
    """
    if given.get("optimizer.name"):
        return {}
    if given.get("optimizer.lr") == "auto":
        return {"optimizer.name": "adamw"} if given.get("optimizer.class_path") else {}
    is_tuned = given.get("train.min_lr") or any(given.get(name) is not None for name in _TUNED_FOR_ADAMW)
    if is_tuned and given.get("objective.name", "sft") != "sft" and given.get("optimizer.lr") is None:
        return {"optimizer.name": "adamw"}  # That rate is for supervised training.
    return {"optimizer.lr": USUAL_ADAMW_RATE} if is_tuned else {}


def require_devices(devices: int | Literal["auto"]) -> None:
    if devices not in ("auto", -1):
        require_positive("devices", int(devices))
