"""LitGPT's commands, flags and recipe keys, in our terms. What has no counterpart is refused, with a remedy."""

import os
import re
from collections.abc import Mapping
from typing import Any

from litlora.errors import OptionError
from litlora.options.commands import MergeOptions

_COMMANDS = {
    **dict.fromkeys(("finetune", "finetune lora"), "finetune_lora"),
    **dict.fromkeys(("generate base", "generate full", "generate lora", "generate_full"), "generate"),
    "finetune full": "finetune_full",
}
_ABSENT_COMMANDS = {
    r"(finetune|generate)[_ ]adapter(_v2)?": "Train LoRA adapters with `litlora finetune_lora`.",
    r"generate[_ ](tp|sequentially|speculatively)": "Use `litlora generate`.",
    r"pretrain": "Use `litlora finetune_full MODEL --random_weights true`.",
    r"convert_(to_litgpt|from_litgpt|pretrained_checkpoint)": "It reads and writes Hugging Face folders as they are.",
    r"validate": "`litlora plan` checks the model and predicts its memory.",
}
_NOT_CONVERTED = "Nothing is converted."
_NOT_COMPILED = (("false",), "Generation uses CUDA graphs instead: see --cuda_graphs.")
_PRINTED = ((), "Send the output of --json to a file.")
_ABSENT_FLAGS: dict[str, dict[str, tuple[tuple[str, ...], str]]] = {  # The values to accept, and the remedy for others
    "download": {
        "--convert_checkpoint": (("true", "false"), _NOT_CONVERTED),
        "--dtype": ((), "Weights are cast as they load: give --precision to the command that uses them."),
        "--model_name": ((), "The architecture is read from the model's config.json, so leave it out."),
    },
    "generate": {"--compile": _NOT_COMPILED},
    "chat": {"--compile": _NOT_COMPILED},
    "evaluate": {
        "--force_conversion": (("true", "false"), _NOT_CONVERTED),
        "--out_dir": _PRINTED,
        "--save_filepath": _PRINTED,
    },
}
_PRECISIONS = {"bfloat16": "bf16-true", "float16": "16-true", "float32": "32-true"}

_GITHUB = "https://raw.githubusercontent.com"
_DATASETS: dict[str, dict[str, str]] = {  # With the keys that say where each one's rows are
    "JSON": {},
    "Alpaca": {
        "download_dir": "data/alpaca",
        "file_name": "alpaca_data_cleaned_archive.json",
        "file_url": f"{_GITHUB}/tloen/alpaca-lora/main/alpaca_data_cleaned_archive.json",
    },
    "AlpacaGPT4": {
        "download_dir": "data/alpacagpt4",
        "file_name": "alpacagpt4_data_cleaned_archive.json",
        "file_url": f"{_GITHUB}/Instruction-Tuning-with-GPT-4/GPT-4-LLM/main/data/alpaca_gpt4_data.json",
    },
    "Alpaca2k": {"repo_id": "mhenrichsen/alpaca_2k_test"},
}
_OTHER_DATASETS = ("LIMA", "Deita", "FLAN", "LongForm", "Dolly", "TextFiles", "TinyStories", "OpenWebText", "LitData")
_DATASET_KEYS = ("file_name", "file_url", "repo_id", "access_token", "include_multiturn_conversations", "subsets")
_SOURCE_KEYS = [f"data.{key}" for key in ("class_path", "path", "url", "download_dir", *_DATASET_KEYS)]
# LitGPT's copies of these models' chat templates. Compared without punctuation, so that class names match too.
_CHAT_STYLES = re.compile(
    r"llama[23]|codellama|tinyllama|gemma|olmo|phi3|phi4(mini)?(reasoning)?|qwen25(math)?|qwen3|qwq|smollm2"
    r"|salamandra|stablelmzephyr|falcon3|r1base|chatml"
)
_OTHER_STYLES = re.compile(
    r"longform|falcon|phi[12]|platypus|stablecode|freewilly2|stablelmalpha|llama2functioncalling|default"
)

# These affect only LitGPT's speed, so they are accepted.
_WITHOUT_EFFECT = ("data.num_workers", "optimizer.fused", "optimizer.foreach", "optimizer.capturable")
_PLAIN_ADAMW, _LITLOGGER = "The optimizer is plain AdamW.", "It is for litlogger: see --help for our loggers."
_ONE_VALUE_ONLY: dict[str, tuple[Any, str]] = {  # The value that we honour, and what to do about any other
    "train.max_tokens": (None, "Limit the run with train.max_steps."),
    "train.tie_embeddings": (None, "The model's config.json says whether its head is tied."),
    "data.ignore_index": (-100, "data.mask_prompt chooses the tokens that are trained."),
    "optimizer.amsgrad": (False, _PLAIN_ADAMW),
    "optimizer.maximize": (False, _PLAIN_ADAMW),
    "optimizer.differentiable": (False, _PLAIN_ADAMW),
    "log.teamspace": (None, _LITLOGGER),
    "log.metadata": (None, _LITLOGGER),
    "log.checkpoint_name": (None, _LITLOGGER),
    "log.log_model": (False, _LITLOGGER),
    "log.save_logs": (True, _LITLOGGER),
}
_UNREAD_MIN_LR = 6e-5  # In every recipe of LitGPT's, whose fine-tuning never reads it

KEYS = frozenset([*_SOURCE_KEYS, *_WITHOUT_EFFECT, *_ONE_VALUE_ONLY, "data.json_path", "optimizer.class_path"]) - {
    "data.path",
    "data.url",
    "data.download_dir",
}
WIDER_KEYS = frozenset(["data.prompt_style", "resume"])  # Ours too, but LitGPT has further values for them
SHORT_FOR = {"optimizer": "optimizer.class_path"}  # As in `--optimizer AdamW`
ALIASES: dict[type, dict[str, str]] = {MergeOptions: {"pretrained_checkpoint_dir": "base_model"}}


def translate_command(arguments: list[str]) -> list[str]:
    """Translate a command line, given without the program's name."""
    for words in (2, 1):
        spelling = " ".join(arguments[:words])
        for pattern, remedy in _ABSENT_COMMANDS.items():
            if re.fullmatch(pattern, spelling):
                raise OptionError(f"litlora has no `{spelling}`. {remedy}")
        if spelling in _COMMANDS:
            arguments = [_COMMANDS[spelling], *arguments[words:]]
    if not arguments or arguments[0] not in _ABSENT_FLAGS:
        return arguments
    command, *flags = arguments
    for flag, (harmless_values, remedy) in _ABSENT_FLAGS[command].items():
        value, flags = _without(flag, flags)
        if value and value[0].lower() not in harmless_values:
            raise OptionError(f"`litlora {command}` has no {flag}. {remedy}")
    if command == "evaluate":
        device, flags = _without("--device", flags)
        dtype, flags = _without("--dtype", flags)
        flags += [f"--accelerator={name.removesuffix(':0')}" for name in device]
        flags += [f"--precision={_PRECISIONS.get(name, name)}" for name in dtype]
    return [command, *flags]


def resolve_aliases(kind: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of the command whose options are `kind`, under our names."""
    resolved = dict(given)
    for theirs, ours in ALIASES.get(kind, {}).items():
        if (value := resolved.pop(theirs, None)) is not None:
            if resolved.get(ours):
                raise OptionError(f"{theirs} is another name for {ours}. Give only one.")
            resolved[ours] = value
    return resolved


def short_name(name: str) -> str:
    """Without the `init_args` level, under which LitGPT nests the keys of a dataset or an optimizer."""
    return re.sub(r"^(data|optimizer)\.init_args(?=\.|$)", r"\1", name)


def translate(recipe: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """The flags laid over the recipe, all by dotted name. A dataset and its keys may be spread over the two."""
    recipe, flags = _name_the_dataset(recipe), _name_the_dataset(flags)
    if KEYS & recipe.keys():  # The recipe is LitGPT's.
        if not any(name.startswith("data.") for name in recipe):
            recipe["data.class_path"] = "Alpaca"
        rate = _number((recipe | flags).get("optimizer.lr"))
        if _number(recipe.get("train.min_lr")) == _UNREAD_MIN_LR and rate is not None and rate < _UNREAD_MIN_LR:
            del recipe["train.min_lr"]
    source = {name: recipe.pop(name) for name in _SOURCE_KEYS if name in recipe}
    if "data.path" in flags or flags.get("data.class_path") not in (None, source.get("data.class_path")):
        source = {}  # The flags replace the recipe's dataset. Its other data options still apply.
    source |= {name: flags.pop(name) for name in _SOURCE_KEYS if name in flags}
    return _translate_values(recipe | flags) | _locate_rows(source)


def _without(flag: str, arguments: list[str]) -> tuple[list[str], list[str]]:
    """The flag's value, if it is there, and the other arguments."""
    for index, argument in enumerate(arguments):
        if argument == flag and index + 1 < len(arguments):
            return arguments[index + 1 : index + 2], arguments[:index] + arguments[index + 2 :]
        if argument.startswith(f"{flag}="):
            return [argument.partition("=")[2]], arguments[:index] + arguments[index + 1 :]
    return [], arguments


def _name_the_dataset(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`--data Alpaca2k` and `--data JSON` arrive as a path."""
    settings = dict(settings)
    path = settings.get("data.path")
    is_class = isinstance(path, str) and path.removeprefix("litgpt.data.") in (*_DATASETS, *_OTHER_DATASETS)
    if is_class and ("data.json_path" in settings or not os.path.exists(str(path))):
        settings["data.class_path"] = settings.pop("data.path")
    if (name := settings.pop("data.class_path", None)) is not None:
        settings["data.class_path"] = re.sub(r"^litgpt\.data\.(\w+\.)?", "", str(name))
    if (json_path := settings.pop("data.json_path", None)) is not None:
        if "data.path" in settings:
            raise OptionError("data.json_path and data.path both name the data. Keep one.")
        settings["data.path"] = json_path
    return settings


def _locate_rows(source: Mapping[str, Any]) -> dict[str, Any]:
    given = {name.removeprefix("data."): value for name, value in source.items() if value is not None}
    dataset = given.pop("class_path", None)
    if dataset not in (None, *_DATASETS):
        raise OptionError(
            f"litlora does not have LitGPT's dataset {dataset}, only {', '.join(_DATASETS)}. "
            "Name its rows with --data FILE, or a hub dataset with --data org/name."
        )
    if dataset == "Alpaca2k":  # It inherits these from Alpaca, and LitGPT never reads them.
        given = {key: value for key, value in given.items() if key not in ("file_name", "file_url")}
    known = _DATASETS[dataset] if dataset else {}
    allowed = {*known, "download_dir"} if known else {"path", "url", "download_dir"}
    if extra := sorted(given.keys() - allowed):
        raise OptionError(
            f"data.{extra[0]} does not apply to {dataset or 'data that is named by its path'}. Remove it."
        )
    if dataset == "JSON" and "path" not in given:
        raise OptionError("The JSON dataset has no file. Name it with --data FILE.")
    given = known | given
    if "repo_id" in given:
        given["path"] = f"hf://datasets/{given.pop('repo_id')}"
    elif known:
        path = os.path.join(str(given["download_dir"]), str(given["file_name"]))
        given = {"path": path, "url": given["file_url"]}
    return {f"data.{key}": value for key, value in given.items()}


def _translate_values(settings: Mapping[str, Any]) -> dict[str, Any]:
    for name, (honoured, remedy) in _ONE_VALUE_ONLY.items():
        if settings.get(name) not in (None, honoured):
            raise OptionError(f"litlora can't honour LitGPT's {name}. {remedy} Remove the setting.")
    if (optimizer := settings.get("optimizer.class_path")) not in (None, "AdamW", "torch.optim.AdamW"):
        raise OptionError(
            f"The optimizer is {optimizer}, but of torch's, litlora has only AdamW, which is Adam at a weight_decay "
            "of 0. Set --optimizer AdamW, or --optimizer.name spectral."
        )
    ours = {name: value for name, value in settings.items() if name not in KEYS}
    if ours.get("eval.max_new_tokens", 0) is None:
        del ours["eval.max_new_tokens"]
    if ours.get("resume") == "auto":
        ours["resume"] = True
    if ours.get("data.prompt_style") is not None:
        ours["data.prompt_style"] = _prompt_style(ours["data.prompt_style"])
    return ours


def _prompt_style(style: Any) -> Any:
    name = str(style.get("class_path") if isinstance(style, Mapping) else style)
    simple = re.sub(r"[\W_]", "", name.removeprefix("litgpt.prompts.").lower())
    if simple in ("alpaca", "flan"):  # The same prompt, but for a row's input, which LitGPT's `flan` drops.
        return "alpaca"
    if _CHAT_STYLES.fullmatch(simple):
        return "template"
    if _OTHER_STYLES.fullmatch(simple) or isinstance(style, Mapping):
        raise OptionError(
            f"litlora does not have LitGPT's prompt style {name}. Use --data.prompt_style auto, "
            "or write the style as a .jinja file for --data.chat_template."
        )
    return style


def _number(value: Any) -> float | None:
    """YAML reads 1e-5, which has no point, as text."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return None
