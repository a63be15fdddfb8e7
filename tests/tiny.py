"""Tiny random checkpoints, written by Transformers, and data to train them on."""

import json
import random

import numpy as np
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from litlora.batch import Batch, Piece
from litlora.checkpoint.folder import Checkpoint
from litlora.data.batches import Packing, Shape, shape_of
from litlora.data.examples import Examples
from litlora.generation.engine import Request
from litlora.model.config import Dtypes, LoRAConfig
from litlora.model.fast_paths import Case, FastPaths
from litlora.options.inference import SamplingOptions
from litlora.parallel.shards import assign, full_tensor, initialise_adapters, load_frozen

CPU = torch.device("cpu")
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
BLOCK_PARTS = frozenset({"query", "key", "value", "projection", "gate", "up", "down"})
FACTS = {"ash?": "grey", "oak?": "brown bark"}
TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Sizes that 2 and 3 ranks don't divide, and a head size that is not the width over the heads.
SHAPE = {
    "vocab_size": 263,
    "hidden_size": 28,
    "intermediate_size": 43,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 256,
    "bos_token_id": None,
    "eos_token_id": 257,
}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_VISION = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 28}
_QWEN_VISION |= {"patch_size": 2, "num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_QWEN_WRAPPERS = ("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp")
_WRAPPERS = {  # What a multimodal model's config holds beside its text model
    **{name: {"vision_config": _QWEN_VISION} for name in _QWEN_WRAPPERS},
    "gemma3": {"vision_config": _VISION},
    "gemma4": {"vision_config": _VISION | {"num_key_value_heads": 1, "head_dim": 8, "position_embedding_size": 4}},
    "gemma4_unified": {
        "vision_config": {"patch_size": 2, "mm_embed_dim": 8, "output_proj_dims": 8, "mm_posemb_size": 4}
    },
    "mistral3": {
        "vision_config": _VISION | {"head_dim": 8, "image_size": 8, "patch_size": 2},
        "image_token_index": 262,
    },
    "muse_glimmer": {
        "vision_config": _VISION | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
        "out_hidden_size": 32,
        "projector_hidden_size": 8,
    },
}
# The mean and deviation of weights whose usual values would hide a fault.
_TELLING = {
    "A_log": (-3, 1),  # Or DeltaNet's state would fade within a token or two.
    "sinks": (1, 1),
    "layer_scalar": (0.8, 0.2),
}


def transformers_config(model_type, /, **settings):
    from transformers import AutoConfig

    shape = SHAPE | {"pad_token_id": None}
    if model_type in ("gpt2", "gpt_neox", "falcon", "phi", "phi3"):  # Their heads add up to their width.
        lacking = {"head_dim"} if "phi" in model_type else {"head_dim", "num_key_value_heads"}
        lacking |= {"intermediate_size"} if model_type in ("gpt2", "falcon") else set()
        shape = {key: value for key, value in shape.items() if key not in lacking} | {"hidden_size": 32}
    if model_type in _WRAPPERS:
        tied = {key: value for key, value in settings.items() if key == "tie_word_embeddings"}
        wrapper = json.loads(json.dumps(_WRAPPERS[model_type]))  # Transformers edits them.
        return AutoConfig.for_model(model_type, text_config=shape | settings, **wrapper, **tied)
    return AutoConfig.for_model(model_type, **shape | settings)


def write_checkpoint(folder, model_type="llama", max_shard_size="1GB", text_type=None, **settings):
    """`text_type` is the `model_type` of a multimodal model's text model, where there is a choice."""
    from tests.oracles import auto_class

    torch.manual_seed(0)
    config = transformers_config(model_type, **settings, **{"model_type": text_type} if text_type else {})
    model = auto_class(config).from_config(config)
    with torch.no_grad():  # Biases start at 0 and norms at 1, which would hide one that is misplaced.
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(torch.empty_like(parameter).normal_(0, 0.2))
            else:
                parameter.normal_(0, parameter.shape[-1] ** -0.5)
        for name, tensor in model.state_dict().items():
            if (word := name.rpartition(".")[2]) in _TELLING:
                tensor.normal_(*_TELLING[word])
            elif model_type == "gpt_oss" and word == "gate_up_proj":  # So that some values reach the clamp at 7
                tensor.mul_(3)
            elif model_type.startswith("gemma4") and name.endswith("q_norm.weight"):  # Its scores have no other scale.
                tensor.mul_(0.3)
    model.save_pretrained(folder, max_shard_size=max_shard_size)

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|end|>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end|>", "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def edit_json(path, remove=(), **changes):
    content = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove}
    path.write_text(json.dumps(content | changes))


def write_rows(path, count, seed=0):
    """Answers of very different lengths, after prompts of which many begin alike."""
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(["sun", "river", "stone", "a", "north"], k=rng.randint(1, most)))

    rows = [
        {"prompt": f"{rng.choice(['Say it again: ', ''])}{i} {words(4)}", "completion": words(9)} for i in range(count)
    ]
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def as_examples(sequences, prompt_lengths=None):
    trained = [np.arange(len(s)) >= n for s, n in zip(sequences, prompt_lengths or [1] * len(sequences), strict=True)]
    bounds = np.cumsum([0, *map(len, sequences)])
    tokens, starts = np.concatenate(sequences).astype(np.int32), np.array([mask.argmax() for mask in trained])
    return Examples(tokens, np.concatenate(trained), bounds, np.arange(len(bounds)), starts)


def random_examples(lengths=(41, 5, 23, 30, 30), shared=12, seed=0):
    """The longer ones share their first `shared` tokens, and each is trained on about its last two thirds."""
    rng = np.random.default_rng(seed)
    beginning = rng.integers(256, size=shared)
    sequences = [rng.integers(256, size=length) for length in lengths]
    for sequence in sequences:
        if len(sequence) > shared:
            sequence[:shared] = beginning
    return as_examples(sequences, [max(1, length // 3) for length in lengths])


def one_batch(examples, dropout_seed=None, padded=False, **packing):
    """All examples in one micro-batch, and the order that they are in."""
    packer = Packing(10**6, **packing)
    ((entries,),) = packer.assign_to_ranks(examples, range(examples.row_count), 1)
    if padded:  # As for a CUDA graph, with room to spare in every size
        tokens, targets, shared, segments, longest = shape_of(entries)
        shape = Shape(tokens + 45, targets + 20, shared and shared + 30, segments + 3, longest + 10)
        packer = Packing(10**6, **packing, shapes=(shape,))
    return packer.pack(examples, entries, dropout_seed), [entry.example for entry in entries]


def prompt_batch(tokens):
    """One sequence, asking for the next token's logits."""
    return Batch.of_pieces([Piece(tokens, 0, len(tokens))])


def generate(engine, prompts, max_new_tokens, stop_ids):
    """The greedy tokens that follow each prompt, up to but without a stop token."""
    options = SamplingOptions(max_new_tokens=max_new_tokens)
    generations = [engine.add(Request(prompt, options, stop_ids)) for prompt in prompts]
    return [[token for token in each.tokens if token not in stop_ids] for each in engine.run(generations)]


def trained_values(model):
    return {
        name: full_tensor(parameter).cpu() for name, parameter in model.named_parameters() if parameter.requires_grad
    }


def load_model(folder, lora=LoRAConfig(), precision="32-true", matmul="exact", device=CPU, quantize=None):  # noqa: B008
    """With B random: at its initial zero, it would hide a wrong scale or a misplaced adapter."""
    checkpoint = Checkpoint.open(str(folder)).with_weights()
    model = checkpoint.empty_model(lora, Dtypes.of(precision, matmul), quantize)
    FastPaths(Case.on(device, model))
    load_frozen(model, checkpoint, device)
    initialise_adapters(model, seed=0)
    generator = torch.Generator().manual_seed(1)
    ups = {name: p for name, p in model.named_parameters() if name.endswith("lora_b")}
    assign(model, {name: 0.1 * torch.randn(up.shape, generator=generator) for name, up in ups.items()})
    return model, checkpoint


def adapter_gradients(model, batch):
    model.zero_grad()
    loss = -model(batch).sum()
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def relative_error(ours, expected):
    """Of two dicts of tensors, each taken as one vector."""
    assert ours.keys() == expected.keys()
    ours, expected = (torch.cat([d[key].flatten().float().cpu() for key in sorted(d)]) for d in (ours, expected))
    return ((ours - expected).norm() / expected.norm()).item()
