"""Transformers and PEFT, given one example at a time."""

import torch
import torch.nn.functional as F
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText


def auto_class(config):
    """For some multimodal models, the causal class would load the text model alone, under other names."""
    return AutoModelForImageTextToText if hasattr(config, "text_config") else AutoModelForCausalLM


def transformers_model(folder):
    loader = auto_class(AutoConfig.from_pretrained(folder))
    return loader.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


def peft_model(base, adapter_dir):
    return PeftModel.from_pretrained(transformers_model(base), adapter_dir, is_trainable=True).eval()


def peft_parameters(model):
    """By the names that they have in a saved adapter."""
    return {name.replace(".default", ""): p for name, p in model.named_parameters() if p.requires_grad}


def logits_and_targets(model, examples, chosen):
    logits, targets = [], []
    for example in chosen:
        tokens = torch.tensor(examples.tokens[examples.span(example)], dtype=torch.int64)
        trained = torch.tensor(examples.trained[examples.span(example)])
        logits.append(model(tokens[None]).logits[0, :-1][trained[1:]])
        targets.append(tokens[trained])
    return torch.cat(logits), torch.cat(targets)


def loss(model, examples, chosen, reduction="mean"):
    return F.cross_entropy(*logits_and_targets(model, examples, chosen), reduction=reduction)
