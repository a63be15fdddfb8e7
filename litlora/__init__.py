"""LoRA fine-tuning of open language models on one GPU or many."""

import inspect
from importlib import import_module
from typing import TYPE_CHECKING, Any, get_args

from litlora.errors import CheckpointError, DataError, InputError, Interrupted, LitLoRAError, OptionError, TrainingError

if TYPE_CHECKING:
    from litlora.commands.chat import chat
    from litlora.commands.doctor import doctor
    from litlora.commands.download import download
    from litlora.commands.evaluate import evaluate
    from litlora.commands.export_gguf import export_gguf
    from litlora.commands.finetune_full import finetune_full
    from litlora.commands.finetune_lora import finetune_lora
    from litlora.commands.generate import generate
    from litlora.commands.inspect_data import inspect_data
    from litlora.commands.load import load
    from litlora.commands.merge_lora import merge_lora
    from litlora.commands.plan import plan
    from litlora.commands.serve import serve
    from litlora.commands.sweep import sweep
    from litlora.commands.upload import upload
    from litlora.objectives import Objective
    from litlora.train.callbacks import Event

__version__ = "0.5.0"
__all__ = [
    "CheckpointError",
    "DataError",
    "Event",
    "InputError",
    "Interrupted",
    "LitLoRAError",
    "Objective",
    "OptionError",
    "TrainingError",
    "chat",
    "doctor",
    "download",
    "evaluate",
    "export_gguf",
    "finetune_full",
    "finetune_lora",
    "generate",
    "inspect_data",
    "load",
    "merge_lora",
    "plan",
    "serve",
    "sweep",
    "upload",
]
_CLASSES = {"Event": "litlora.train.callbacks", "Objective": "litlora.objectives"}


def __getattr__(name: str) -> Any:
    # Commands import torch, which takes seconds that `litlora --help` should not wait for.
    if name in _CLASSES:
        return getattr(import_module(_CLASSES[name]), name)
    if name in __all__:
        return _with_keywords_listed(getattr(import_module(f"litlora.commands.{name}"), name))
    raise AttributeError(f"module 'litlora' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def _with_keywords_listed(command: Any) -> Any:
    """Notebooks complete arguments from a function's signature, and do not look inside an `Unpack` as editors do."""
    signature = inspect.signature(command)
    *named, last = signature.parameters.values()
    if last.kind is last.VAR_KEYWORD:  # Unless they were listed by an earlier call
        for name, kind in get_args(last.annotation)[0].__annotations__.items():
            named.append(inspect.Parameter(name, last.KEYWORD_ONLY, default=..., annotation=kind))
        command.__signature__ = signature.replace(parameters=named)
    return command
