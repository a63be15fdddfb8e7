"""The wrap policies on two CPU ranks beside Transformers with PEFT under FSDP2, and each one's estimated time.

    python -m benchmarks links --data instructions.json gsm8k/train.jsonl

Each runs on loopback, and then between two network namespaces whose link is throttled until the bytes of `block`
take four times as long as `none` computes. That part needs Linux, root, `ip` and `tc`.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.runners import Case, Machine, timed_part
from benchmarks.tables import add_write_option, header, publish, row
from litlora.planner.hardware import GIB

PEER = "peer"
_ADDRESSES = ("10.0.0.1", "10.0.0.2")  # Seen only inside the two namespaces
_GATHERING_OVER_COMPUTING = 4


@dataclass(frozen=True)
class Step:
    """The mean of the timed ones."""

    name: str
    tokens: float
    seconds: float
    estimated_seconds: float | None = None
    received_bytes: float | None = None


@contextlib.contextmanager
def throttled_namespaces(bytes_per_second: float) -> Iterator[list[str]]:
    """Two new network namespaces that reach only each other, at this rate in each direction."""

    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    names = [f"litlora-{os.getpid()}-{rank}" for rank in range(2)]
    with contextlib.ExitStack() as stack:
        for name in names:
            run(f"ip netns add {name}")
            stack.callback(run, f"ip netns delete {name}")  # The link goes with it.
        run(f"ip -n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for name, address in zip(names, _ADDRESSES, strict=True):
            run(f"ip -n {name} address add {address}/24 dev wire")
            run(f"ip -n {name} link set lo up")
            run(f"ip -n {name} link set wire up")
            run(f"tc -n {name} qdisc add dev wire root tbf rate {bytes_per_second:.0f}bps burst 128kb latency 100ms")
        yield names


def launch(namespaces: Sequence[str], *arguments: object) -> None:
    """Run a module as two ranks with a thread each: on loopback, or one in each namespace."""
    torchrun = [sys.executable, "-m", "torch.distributed.run"]
    commands = [[*torchrun, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]]
    if namespaces:
        meeting = ["--nnodes=2", f"--master-addr={_ADDRESSES[0]}"]
        commands = [
            ["ip", "netns", "exec", name, *torchrun, *meeting, f"--node-rank={rank}"]
            for rank, name in enumerate(namespaces)
        ]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "wire" if namespaces else "lo"}
    with contextlib.ExitStack() as stack:
        processes = []
        for command in commands:
            process = subprocess.Popen([*command, "-m", *map(str, arguments)], env=environment, stdout=sys.stderr)
            processes.append(stack.enter_context(process))
            stack.callback(process.terminate)
        for process in processes:
            if process.wait():
                raise subprocess.CalledProcessError(process.returncode, process.args)


def time_litlora(case: Case, policy: str, namespaces: Sequence[str]) -> Step:
    out_dir = Path(tempfile.mkdtemp(dir=case.scratch))
    options = case.options | {"checkpoint_dir": case.job["model"], "wrap_policy": policy, "out_dir": out_dir}
    options |= {"train.log_interval": case.warmup, "eval.samples": 0}
    launch(namespaces, "litlora", "finetune_lora", *(f"--{name}={value}" for name, value in options.items()))
    tokens, _, seconds = timed_part(out_dir, case.warmup)
    plan = json.loads((out_dir / "summary.json").read_text())["plan"]
    steps, estimated = plan["steps"] - case.warmup, plan["estimated_seconds"] * tokens / plan["tokens"]
    name = f"`{policy}`" + f", which took `{plan['wrap_policy']}`" * (policy == "auto")
    return Step(name, tokens / steps, seconds / steps, estimated / steps, plan["exchanged_gib_per_update"] * GIB)


def time_peer(case: Case, accumulations: Sequence[int], namespaces: Sequence[str]) -> Step:
    job, out = case.scratch / "job.json", case.scratch / "peer.json"
    job.write_text(json.dumps(case.job | {"accumulations": accumulations}))
    launch(namespaces, "benchmarks.sharded_peer", job, out)
    accumulation, seconds = min(json.loads(out.read_text()).items(), key=lambda tried: tried[1])
    steps = len(case.job["steps"]) - case.warmup
    return Step(f"Transformers, PEFT and FSDP2 (accumulation {accumulation})", case.tokens / steps, seconds / steps)


def time_all(case: Case, names: list[str], accumulations: list[int], namespaces: Sequence[str]) -> dict[str, Step]:
    steps = {}
    for name in names:
        steps[name] = (
            time_peer(case, accumulations, namespaces) if name == PEER else time_litlora(case, name, namespaces)
        )
        print(steps[name], file=sys.stderr, flush=True)
    return steps


def rows(case: Case, link: str, steps: dict[str, Step]) -> Iterator[str]:
    for step in steps.values():
        estimate, received = step.estimated_seconds, step.received_bytes
        yield row(
            case.name,
            link,
            step.name,
            f"{step.tokens / step.seconds:,.0f}",
            f"{steps['none'].seconds / step.seconds:.0%}" if "none" in steps else "",
            "" if received is None else f"{received / 2**20:,.0f}",
            f"{step.seconds:.2f}",
            "" if estimate is None else f"{estimate:.2f} ({estimate / step.seconds - 1:+.0%})",
        )


def main(parser: argparse.ArgumentParser) -> None:
    policies = ["none", "pipeline", "block", "ignored_states", "frozen_linear", "auto", PEER]
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--data", nargs="+", required=True, help="Files.")
    parser.add_argument("--steps", type=int, default=4, help="Of each run. The first is not timed.")
    parser.add_argument("--rows", type=int, default=16, help="In a step.")
    parser.add_argument("--loopback", nargs="*", choices=policies, default=policies)
    parser.add_argument("--throttled", nargs="*", choices=policies, default=["none", "pipeline", "block", "auto"])
    parser.add_argument(
        "--rate", type=float, help="MB/s of the throttled link. Unset, it follows from loopback's runs."
    )
    parser.add_argument("--accumulations", nargs="+", type=int, default=[1, 2, 4], help="The peer's best is shown.")
    add_write_option(parser)
    arguments = parser.parse_args()
    if arguments.throttled and not arguments.rate and not {"none", "block"} <= set(arguments.loopback):
        parser.error("The throttled link needs --rate, or none and block among --loopback.")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # So that the namespaces are deleted

    machine = Machine("cpu", "32-true")
    shared = machine.options("false") | {"checkpoint_dir": arguments.model, "train.max_steps": arguments.steps}
    lines = [
        f"{arguments.model}, {machine}, {arguments.steps} steps of {arguments.rows} rows.\n",
        header("Data", "Link", "Policy", "tok/s", "Of `none`", "MiB received", "Step, s", "Estimated, s"),
    ]
    with tempfile.TemporaryDirectory() as folder:
        for data in arguments.data:
            options = shared | {"data.path": Path(data).resolve(), "train.global_batch_size": arguments.rows}
            case = Case("/".join(Path(data).parts[-2:]).removeprefix("data/"), options, 1, Path(folder))
            plain = time_all(case, arguments.loopback, arguments.accumulations, ())
            lines += rows(case, "loopback", plain)
            if arguments.throttled:
                rate = 1e6 * (arguments.rate or 0) or (
                    plain["block"].received_bytes / (_GATHERING_OVER_COMPUTING * plain["none"].seconds)
                )
                with throttled_namespaces(rate) as namespaces:
                    slow = time_all(case, arguments.throttled, arguments.accumulations, namespaces)
                lines += rows(case, f"{rate / 1e6:.3g} MB/s", slow)
    publish("links", lines, arguments.write)
