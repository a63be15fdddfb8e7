"""One row for each objective, and data to train it on."""

import random

WORDS = ["sun", "river", "stone", "a", "north"]


def pairs(count, seed=0):
    rng = random.Random(seed)

    def words(most):
        return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))

    return [{"prompt": f"{i} {words(4)}", "chosen": f"{words(4)}.", "rejected": f"{words(4)}!"} for i in range(count)]


def labelled(count, seed=0):
    rows = enumerate(pairs(count, seed))
    return [{"prompt": row["prompt"], "completion": row["chosen"], "label": i % 3 > 0} for i, row in rows]


def prompts(count, seed=0):
    """Every third gives all its samples the same reward."""
    return [{"prompt": row["prompt"], "factor": i % 3} for i, row in enumerate(pairs(count, seed))]


def low_ids(completion_ids, factor, **_):
    return [each * sum(token < 128 for token in ids) for ids, each in zip(completion_ids, factor, strict=True)]


SAMPLING = {"name": "grpo", "rewards": [low_ids], "num_generations": 3, "max_new_tokens": 5}
CASES = {
    "dpo": ({"name": "dpo"}, pairs),
    "dpo with a supervised term": ({"name": "dpo", "beta": 0.3, "sft_weight": 0.4}, pairs),
    "simpo": ({"name": "simpo"}, pairs),
    "orpo": ({"name": "orpo"}, pairs),
    "kto": ({"name": "kto", "undesirable_weight": 1.5}, labelled),
    "grpo": (SAMPLING, prompts),
    "grpo with a KL penalty": (SAMPLING | {"beta": 0.2}, prompts),
}


def options_of(case, model, rows=7, held_out=2):
    """By default two steps, of 4 rows and 3."""
    objective, rows_of = CASES[case]
    options = {"checkpoint_dir": model, "objective": objective, "data.path": rows_of(rows), "lora_r": 2}
    options |= {"data.val_path": rows_of(held_out, seed=1)} if held_out else {"data.val_split_fraction": 0}
    options |= {"accelerator": "cpu", "precision": "32-true", "compile": False, "eval.samples": 0}
    return options | {"train.global_batch_size": 4, "optimizer.lr": 0.02}
