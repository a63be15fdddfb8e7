"""`python -m benchmarks NAME`. Each benchmark has a `--help` of its own."""

import argparse
import inspect
import pkgutil
import sys

# By name: its function in this package, which is imported only when it is chosen, and what it shows.
BENCHMARKS = {
    "gpu": ("gpu:main", "For a GPU machine, in under ten minutes: tests, peers, memory, generation and profiles"),
    "counts": ("counts:main", "Captures, kernels, bytes, host time and peaks on a pretend H100, beside their targets"),
    "speed": ("speed:main", "Training beside each peer that is installed, other settings, wrap policies, a short run"),
    "links": ("links:main", "Wrap policies on two CPU ranks, on loopback and a throttled link, beside FSDP2 with PEFT"),
    "families": ("families:families", "Other architectures beside Transformers with PEFT"),
    "full": ("families:full", "Full fine-tuning beside Transformers"),
    "objectives": ("objectives:main", "DPO and GRPO beside TRL: time, memory and held-out accuracy"),
    "generation": ("generation:main", "Generation beside Transformers"),
    "memory": ("memory:main", "A rank's peak memory beside the prediction"),
    "recipes": ("recipes:main", "The table of config_hub/README.md"),
    "flatness": ("long_runs:flatness", "Memory, time per token and compiled graphs over a long run"),
    "saving": ("long_runs:saving", "How long a checkpoint stalls training"),
    "kills": ("long_runs:kills", "The result of a run that is killed again and again"),
    "merge": ("merge:main", "Peak memory and time of merge_lora"),
    "data": ("prepare_data:main", "Preparing data beside TRL"),
    "steps": ("steps:main", "Steps and CPU seconds to a held-out loss: the default optimizer beside AdamW"),
    "optimizer": ("steps:overhead", "What the optimizer adds to a step on a CPU"),
    "sweep": ("steps:sweep_cost", "A sweep of eight rates beside one run"),
    "wikisql": ("wikisql:main", "Exact match before and after the first fine-tune, beside PEFT"),
}


def main() -> None:
    listing = "\n".join(f"  {name:14}{shows}" for name, (_, shows) in BENCHMARKS.items())
    plain = {"formatter_class": argparse.RawDescriptionHelpFormatter}
    parser = argparse.ArgumentParser("python -m benchmarks", description=f"{__doc__}\n\n{listing}", **plain)
    parser.add_argument("name", choices=BENCHMARKS, metavar="NAME")
    name = parser.parse_args(sys.argv[1:2] or ["--help"]).name
    del sys.argv[1]
    run = pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name][0]}")
    description = inspect.getdoc(run) or inspect.getmodule(run).__doc__
    run(argparse.ArgumentParser(f"{parser.prog} {name}", description=description, **plain))


if __name__ == "__main__":
    main()
