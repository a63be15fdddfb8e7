"""Each command's options as `TypedDict`s, from which editors complete its keyword arguments.

`python tutorials/write_options.py` writes this file from the dataclasses, since a type checker can't derive it.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, TypedDict

from litlora.options.objective import HasLoss
from litlora.options.parser import PathLike


class DataKeywords(TypedDict, total=False):
    path: PathLike | Iterable[Any] | None
    weights: list[float] | None
    url: str | None
    download_dir: PathLike | None
    encoding: str | None
    val_path: PathLike | Iterable[Any] | None
    val_split_fraction: float | None
    seed: int | None
    mask_prompt: bool
    prompt_style: Literal["auto", "template", "alpaca", "plain"]
    chat_template: PathLike | None
    template_kwargs: dict[str, Any]
    system_prompt: str | None
    prompt_template: str | None
    labels: list[str] | None
    prompt_field: str | list[str] | None
    response_field: str | None
    rejected_field: str | None
    messages_field: str | None
    text_field: str | None
    response_marker: str | None
    keep_reasoning: bool
    allow_json: bool
    skip_refused_rows: bool
    skip_by_label: bool | None


class ObjectiveKeywords(TypedDict, total=False):
    name: str
    beta: float | None
    sft_weight: float | None
    gamma: float | None
    desirable_weight: float | None
    undesirable_weight: float | None
    rewards: Iterable[str | Callable[..., Any]] | None
    reward_weights: list[float] | None
    num_generations: int | None
    max_new_tokens: int | None


class TrainKeywords(TypedDict, total=False):
    global_batch_size: int
    micro_batch_size: int | None
    epochs: int | float | None
    max_steps: int | None
    max_time: float | None
    max_seq_length: int | None
    lr_schedule: Literal["cosine", "linear", "constant"]
    lr_warmup_steps: int | None
    lr_warmup_fraction: float | None
    min_lr: float
    max_norm: float | None
    save_interval: int | None
    keep_checkpoints: int | None
    hang_timeout: float | None
    log_interval: int | None


class EvalKeywords(TypedDict, total=False):
    interval: int | None
    max_iters: int | None
    patience: int | None
    initial_validation: bool
    final_validation: bool
    max_new_tokens: int
    evaluate_example: Literal["first", "random"] | int
    samples: int


class OptimizerKeywords(TypedDict, total=False):
    name: Literal["spectral", "adamw"] | None
    lr: float | Literal["auto"]
    weight_decay: float
    betas: tuple[float, float]
    eps: float


class LogKeywords(TypedDict, total=False):
    project: str | None
    run: str | None
    group: str | None


class FinetuneKeywords(TypedDict, total=False):
    method: Literal["lora", "full"]
    random_weights: bool
    out_dir: PathLike
    resume: bool
    accelerator: Literal["auto", "cuda", "mps", "cpu"]
    devices: int | Literal["auto"]
    num_nodes: int
    wrap_policy: Literal["auto", "block", "frozen_linear", "ignored_states", "none", "pipeline"]
    optimize: Literal["runtime", "memory"]
    memory_limit: float | None
    precision: Literal["bf16-true", "bf16-mixed", "16-true", "16-mixed", "32-true"] | None
    quantize: Literal["none", "nf4", "int8", "bnb.nf4", "bnb.nf4-dq", "bnb.int8-training"] | None
    matmul: Literal["exact", "int8", "fp8"]
    grad_checkpoint: Literal["auto"] | bool
    compile: Literal["auto"] | bool
    cuda_graphs: Literal["auto"] | bool
    lora_r: int
    lora_alpha: float | None
    lora_dropout: float
    lora_query: bool
    lora_key: bool
    lora_value: bool
    lora_projection: bool
    lora_mlp: bool
    lora_head: bool
    lora_target_modules: str | list[str] | None
    lora_layers: int | None
    lora_rslora: bool
    lora_dora: bool
    new_tokens: list[str] | None
    initial_adapter: PathLike | None
    data: DataKeywords | PathLike | Iterable[Any]
    objective: ObjectiveKeywords | str | HasLoss
    train: TrainKeywords
    eval: EvalKeywords
    optimizer: OptimizerKeywords
    log: LogKeywords
    logger_name: Literal["csv", "tensorboard", "wandb", "mlflow"]
    seed: int
    access_token: str | None


class DownloadKeywords(TypedDict, total=False):
    checkpoint_dir: PathLike
    tokenizer_only: bool
    access_token: str | None


class ModelKeywords(TypedDict, total=False):
    base_model: PathLike | None
    accelerator: Literal["auto", "cuda", "mps", "cpu"]
    devices: int | Literal["auto"]
    precision: Literal["bf16-true", "bf16-mixed", "16-true", "16-mixed", "32-true"] | None
    quantize: Literal["none", "nf4", "int8", "bnb.nf4", "bnb.nf4-dq", "bnb.int8-training"] | None
    memory_limit: float | None
    stream_layers: bool
    cuda_graphs: bool
    access_token: str | None


class SamplingKeywords(TypedDict, total=False):
    max_new_tokens: int
    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    seed: int | None
    stop: str | list[str] | None


class ChatKeywords(SamplingKeywords, ModelKeywords, total=False):
    sys_prompt: str | None
    tools: str | list[dict[str, Any]] | None
    compare: bool


class PromptFileKeywords(TypedDict, total=False):
    encoding: str | None


class GenerateKeywords(ChatKeywords, total=False):
    prompt: str | list[dict[str, Any]] | None
    messages: str | list[dict[str, Any]] | None
    prompt_file: PathLike | None
    data: PromptFileKeywords
    limit: int | None
    num_samples: int
    batch_size: int | None
    json: bool
    classify: bool
    labels: list[str] | None
    output: str | None
    overwrite: bool


class TerminalChatKeywords(ChatKeywords, total=False):
    multiline: bool


class ServeKeywords(ModelKeywords, total=False):
    name: str | None
    adapters: str | list[str] | None
    host: str
    port: int
    api_key: str | None
    batch_size: int
    max_queue: int
    max_context: int | None
    max_body_mib: float


class EvaluateKeywords(ModelKeywords, total=False):
    data: DataKeywords | PathLike | Iterable[Any]
    tasks: str | list[str] | None
    num_fewshot: int | None
    limit: int | None
    compare: bool
    exact_match: bool
    max_new_tokens: int | None
    stop: str | list[str] | None
    batch_size: int | None
    seed: int
    json: bool


class _AdapterKeywords(TypedDict, total=False):
    out_dir: PathLike | None
    base_model: PathLike | None
    access_token: str | None


class MergeKeywords(_AdapterKeywords, total=False):
    precision: Literal["bf16-true", "bf16-mixed", "16-true", "16-mixed", "32-true"] | None
    base_weights: Literal["trained", "stored"]
    check: bool
    max_drift: float | None
    accelerator: Literal["auto", "cuda", "mps", "cpu"]


class GGUFKeywords(_AdapterKeywords, total=False):
    pass


class UploadKeywords(TypedDict, total=False):
    private: bool
    base_model_id: str | None
    overwrite: bool
    dry_run: bool
    access_token: str | None


class DoctorKeywords(TypedDict, total=False):
    devices: int | Literal["auto"]
    accelerator: Literal["auto", "cuda", "mps", "cpu"]
    access_token: str | None
