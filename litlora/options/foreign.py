"""The settings of TRL, Transformers, PEFT, Unsloth and Axolotl in our terms, for errors and for the manual.

They are explained and never translated: most differ from ours in some detail, and a guess would change the result.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

from litlora.errors import OptionError


class Equivalent(NamedTuple):
    theirs: str  # Names, with spaces between them
    ours: str  # Empty if there is nothing to set
    note: str = ""

    @property
    def advice(self) -> str:
        return " ".join(filter(None, [f"Use `{self.ours}`." if self.ours else "Leave it out.", self.note]))


TRAINING = (
    Equivalent("model model_name model_name_or_path base_model", "checkpoint_dir", "It is also the first argument."),
    Equivalent("output_dir", "out_dir"),
    Equivalent(
        "dataset dataset_name datasets train_dataset train_file data_files",
        "data.path",
        "`--data` is short for it. It takes files, folders and hub datasets, and recognises their fields.",
    ),
    Equivalent("eval_dataset test_datasets validation_file", "data.val_path"),
    Equivalent("val_set_size test_size", "data.val_split_fraction"),
    Equivalent("probabilities interleave_probs", "data.weights", "They are repeats of each file's rows, not shares."),
    Equivalent("dataset_text_field text_column", "data.text_field"),
    Equivalent("field_messages", "data.messages_field"),
    Equivalent("field_instruction field_prompt", "data.prompt_field"),
    Equivalent("field_output field_completion", "data.response_field"),
    Equivalent(
        "formatting_func", "data.prompt_template", "From Python, `data` also takes rows that you have formatted."
    ),
    Equivalent("default_system_message", "data.system_prompt"),
    Equivalent("chat_template_path chat_template_jinja", "data.chat_template", "It names a `.jinja` file."),
    Equivalent("chat_template_kwargs", "data.template_kwargs"),
    Equivalent(
        "completion_only_loss assistant_only_loss train_on_responses_only",
        "data.mask_prompt",
        "It is true by default, and works with any chat template.",
    ),
    Equivalent("train_on_inputs", "data.mask_prompt", "It means the opposite."),
    Equivalent("response_template response_part", "data.response_marker", "Only plain `text` rows need it."),
    Equivalent("roles_to_train train_on_eos instruction_part", "", "Each answer is trained, with its stop token."),
    Equivalent("data_seed", "data.seed"),
    Equivalent("random_state", "seed"),
    Equivalent("max_length sequence_len", "train.max_seq_length"),
    Equivalent(
        "per_device_train_batch_size gradient_accumulation_steps batch_size",
        "train.global_batch_size",
        "Set it to the batch size per device, times the accumulation steps, times the devices.",
    ),
    Equivalent(
        "micro_batch_size",
        "train.global_batch_size",
        "Multiply by the accumulation steps and the devices. `train.micro_batch_size` only limits memory.",
    ),
    Equivalent("rl stage pref_loss", "objective.name", "It is `sft`, `dpo`, `simpo`, `orpo`, `kto` or `grpo`."),
    Equivalent(
        "loss_type loss_weights rpo_alpha pref_ftx",
        "objective.name",
        "Each has its default loss. `objective.sft_weight` adds a supervised term to DPO's.",
    ),
    Equivalent("beta rl_beta dpo_beta pref_beta orpo_alpha", "objective.beta"),
    Equivalent("simpo_gamma", "objective.gamma"),
    Equivalent("field_rejected", "data.rejected_field"),
    Equivalent(
        "ref_model precompute_ref_log_probs",
        "",
        "The reference is the model as the run found it, and is computed once for each row.",
    ),
    Equivalent("reward_funcs", "objective.rewards", "The functions keep their signature."),
    Equivalent("num_generations", "objective.num_generations", "`train.global_batch_size` counts prompts."),
    Equivalent("max_completion_length", "objective.max_new_tokens"),
    Equivalent("use_vllm vllm_mode fast_inference", "", "Answers are sampled from the weights that are trained."),
    Equivalent("num_train_epochs num_epochs", "train.epochs"),
    Equivalent(
        "learning_rate", "optimizer.lr", "Naming a rate selects AdamW. Without one, it is chosen for the model."
    ),
    Equivalent("lr_scheduler_type lr_scheduler", "train.lr_schedule"),
    Equivalent("warmup_steps", "train.lr_warmup_steps"),
    Equivalent("warmup_ratio", "train.lr_warmup_fraction"),
    Equivalent("optim", "optimizer.name", "Adapters' optimizer state is small, so there is no 8-bit or paged form."),
    Equivalent("adam_beta1 adam_beta2", "optimizer.betas", "It takes both, as in `[0.9, 0.95]`."),
    Equivalent("adam_epsilon", "optimizer.eps"),
    Equivalent("max_grad_norm", "train.max_norm"),
    Equivalent("r rank lora_rank", "lora_r"),
    Equivalent(
        "target_modules lora_target_linear target_parameters lora_target_parameters exclude_modules",
        "lora_target_modules",
        "It names what is adapted. The default is every linear layer.",
    ),
    Equivalent("layers_to_transform peft_layers_to_transform", "lora_layers", "It counts layers from the last."),
    Equivalent("use_rslora peft_use_rslora", "lora_rslora"),
    Equivalent("use_dora peft_use_dora", "lora_dora"),
    Equivalent(
        "modules_to_save lora_modules_to_save trainable_token_indices tokens",
        "new_tokens",
        "It trains only those tokens' rows of the embedding and head. `lora_head` adapts the whole head.",
    ),
    Equivalent("lora_model_dir adapter_name_or_path", "initial_adapter"),
    Equivalent("load_in_4bit bnb_4bit_quant_type use_bnb_nested_quant", "quantize", "`nf4` is QLoRA's format."),
    Equivalent("load_in_8bit", "quantize", "Its value is `int8`."),
    Equivalent("adapter use_peft peft_config", "method", "LoRA is the default, and QLoRA is `--quantize nf4`."),
    Equivalent("full_finetuning", "method", "Or run `litlora finetune_full`."),
    Equivalent("bf16 fp16 dtype torch_dtype", "precision", "The default is bfloat16 wherever that is native."),
    Equivalent(
        "gradient_checkpointing use_gradient_checkpointing activation_checkpointing activation_offloading",
        "grad_checkpoint",
        "The default does as much of it as the memory needs.",
    ),
    Equivalent("torch_compile", "compile"),
    Equivalent("use_cpu", "accelerator"),
    Equivalent("num_processes nproc_per_node num_gpus", "devices"),
    Equivalent("fsdp fsdp_config deepspeed", "wrap_policy", "The default takes the fastest policy that fits."),
    Equivalent("eval_steps eval_strategy evaluation_strategy evals_per_epoch", "eval.interval", "It counts steps."),
    Equivalent("eval_on_start", "eval.initial_validation"),
    Equivalent(
        "early_stopping_patience load_best_model_at_end metric_for_best_model greater_is_better",
        "eval.patience",
        "It goes by the validation loss. A callback can stop on a metric.",
    ),
    Equivalent("save_steps save_strategy saves_per_epoch", "train.save_interval", "It counts steps."),
    Equivalent("save_total_limit", "train.keep_checkpoints"),
    Equivalent("resume_from_checkpoint auto_resume_from_checkpoints", "resume", "It continues the run in `out_dir`."),
    Equivalent("logging_steps", "train.log_interval", "It counts micro-batches. Loggers get every step in any case."),
    Equivalent("report_to", "logger_name"),
    Equivalent("wandb_project", "log.project"),
    Equivalent("run_name wandb_name", "log.run"),
    Equivalent("token hub_token", "access_token"),
    Equivalent(
        "packing packing_strategy sample_packing eval_packing padding_free pad_to_sequence_len group_by_length",
        "",
        "Examples are always packed without padding, and never attend to each other.",
    ),
    Equivalent(
        "attn_implementation flash_attention sdp_attention xformers_attention use_liger_kernel",
        "",
        "The fastest kernels that pass a check at start-up are always used.",
    ),
    Equivalent(
        "per_device_eval_batch_size eval_batch_size auto_find_batch_size", "", "Micro-batches are sized to fit."
    ),
    Equivalent(
        "dataset_num_proc dataloader_num_workers dataset_prepared_path dataset_kwargs remove_unused_columns",
        "",
        "Rows are tokenised once, before training.",
    ),
    Equivalent(
        "eos_token pad_token special_tokens",
        "",
        "Nothing is padded, and answers stop where the chat template ends them. `new_tokens` adds tokens.",
    ),
    Equivalent(
        "tokenizer processing_class model_type tokenizer_type task_type lora_task_type fan_in_fan_out "
        "lora_fan_in_fan_out",
        "",
        "It is read from the model's folder.",
    ),
    Equivalent(
        "bias lora_bias init_lora_weights loftq_config rank_pattern alpha_pattern neftune_noise_alpha "
        "label_smoothing_factor",
        "",
        "litlora has no such variant: it trains as with that setting's default.",
    ),
    Equivalent("model_revision", "", "Fetch that revision with `hf download`, and name its folder."),
    Equivalent("push_to_hub hub_model_id hub_private_repo hub_revision", "", "Run `litlora upload` afterwards."),
    Equivalent("compute_metrics", "", "From Python, `metrics=[...]` scores generated answers."),
    Equivalent("trust_remote_code", "", "No code from a checkpoint is ever run."),
)
_OTHER_COMMANDS = (
    Equivalent("max_tokens max_completion_tokens max_length", "max_new_tokens"),
    Equivalent("do_sample", "temperature", "Above 0, tokens are sampled."),
    Equivalent("system system_prompt", "sys_prompt"),
    Equivalent("n num_return_sequences", "num_samples"),
)


def refuse_foreign(names: Iterable[str], known: Collection[str], trains: bool, where: str = "") -> None:
    """All of another tool's settings get one error, so that a whole recipe can be rewritten at once."""
    rows = TRAINING if trains else [row for row in (*_OTHER_COMMANDS, *TRAINING) if row.ours in known]
    by_name = {name: row for row in reversed(rows) for name in row.theirs.split()}
    unknown = {name: name.replace("-", "_") for name in names if name not in known}
    if by_name.keys().isdisjoint(unknown.values()):
        return
    # Beside those, `max_steps` is theirs too, and belongs in a group.
    by_name = {ours.partition(".")[2]: Equivalent("", ours) for ours in sorted(known) if "." in ours} | by_name
    found: dict[Equivalent, list[str]] = {}
    for name, key in unknown.items():
        if row := by_name.get(key):
            found.setdefault(row, []).append(f"'{name}'")
    lines = [f"Unknown option {' and '.join(spelt)}{where}. {row.advice}" for row, spelt in found.items()]
    if len(lines) == 1:
        raise OptionError(lines[0])
    listed = (f"  {', '.join(spelt)}: {row.advice}" for row, spelt in found.items())
    raise OptionError("\n".join([f"These options{where} are another tool's:", *listed]))
