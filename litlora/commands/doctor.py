"""`litlora doctor`: running the checks, and reporting them without secrets or the user's name."""

import contextlib
import getpass
import os
import platform
import re
import textwrap
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from importlib import metadata
from json import dumps

import huggingface_hub
from typing_extensions import Unpack

import litlora
from litlora.checkpoint.folder import Checkpoint
from litlora.commands import doctor_checks as checks
from litlora.commands.doctor_checks import Check
from litlora.commands.terminal import printable
from litlora.errors import LitLoRAError, OptionError
from litlora.options.commands import DoctorOptions
from litlora.options.keywords import DoctorKeywords
from litlora.options.parser import PathLike, check_options
from litlora.parallel.devices import Devices
from litlora.parallel.gpus import usable_gpus

_SECRET_NAME = re.compile("TOKEN|SECRET|PASSWORD|_KEY")
_SHORTEST_SECRET = 8  # Shorter values are switches, as in TOKENIZERS_PARALLELISM=false.
_PACKAGES = ("lightning", "triton", "fla-core", "huggingface_hub", "tokenizers", "safetensors", "numpy")
_VARIABLES = re.compile(r"CUDA_VISIBLE_DEVICES|CC|CXX|PYTORCH_(CUDA_)?ALLOC_CONF|(TORCH_)?NCCL_.*|GLOO_.*")
_WIDTH, _NAME_WIDTH = 100, 20


@dataclass(frozen=True)
class Diagnosis:
    ok: bool  # Nothing that a run needs is broken.
    versions: dict[str, str]
    environment: dict[str, str]
    checks: list[Check]


def doctor(checkpoint_dir: PathLike | None = None, json: bool = False, **options: Unpack[DoctorKeywords]) -> Diagnosis:
    """Check this machine, and print a report to paste into a bug report. No weights are read or downloaded.

    After the report, it raises a `LitLoRAError` if something that a run needs is broken.

    Args:
        checkpoint_dir: A model at whose shapes the fast paths are checked. Unset, a small Llama's.
        json: Print the report as JSON.
        **options: Those of `litlora doctor --help`.
    """
    settings = check_options(DoctorOptions, {"checkpoint_dir": checkpoint_dir, "json": json, **options})
    model, token = settings.checkpoint_dir, settings.access_token
    checkpoints = checks.small_models() if model is None else [Checkpoint.open(model, token)]
    devices = _devices(settings)
    leads = devices is None or devices.is_rank_zero

    def show(text: str) -> None:
        if leads and not json:  # At once, so that a check that crashes the process leaves those before it.
            print(printable(text), flush=True)

    versions = _versions()
    environment = {
        name: _redacted(os.environ[name], token) for name in sorted(os.environ) if _VARIABLES.fullmatch(name)
    }
    show(_wrapped(", ".join(f"{name}\xa0{version}" for name, version in versions.items())).replace("\xa0", " "))
    show("".join(f"{name}={value}\n" for name, value in environment.items()))
    found: list[Check] = []
    for group in _groups(checkpoints, devices):
        found += (group := [replace(check, reason=_redacted(check.reason, token)) for check in group])
        for line in _lines(group):
            show(line)
    broken = [check.name for check in found if check.status == "broken"]
    diagnosis = Diagnosis(not broken, versions, environment, found)
    if leads and json:
        print(dumps(asdict(diagnosis) | {"checks": [asdict(check) | {"ok": check.ok} for check in found]}))
    if broken:
        raise LitLoRAError(f"A run would fail here. The report says what is wrong with: {', '.join(broken)}.")
    show("\nA run will work here" + (", with the warnings above." if not all(check.ok for check in found) else "."))
    return diagnosis


def _devices(settings: DoctorOptions) -> Devices | None:
    """None if torch can't use the GPUs, which is a finding and not bad input."""
    try:
        return Devices.choose(settings.accelerator, settings.devices)
    except OptionError:
        if settings.accelerator in ("auto", "cuda") and usable_gpus()[1]:
            return None
        raise


def _groups(checkpoints: list[Checkpoint], devices: Devices | None) -> Iterator[list[Check]]:
    yield [checks.driver(), checks.torch_build(needs_gpus=devices is None), checks.c_compiler()]
    if devices is None:
        return
    yield checks.collectives(devices)  # Before this process takes memory on a GPU
    if devices.is_rank_zero:
        yield [working := checks.device(devices)]
        if working.ok:
            yield [*checks.allocator(devices), checks.model(checkpoints[0], devices)]
            yield checks.fast_paths(checkpoints, devices)


def _lines(group: list[Check]) -> Iterator[str]:
    """Fast paths that go unused for the same reason share an entry."""
    entries: dict[str, list[Check]] = {}
    for check in group:
        entries.setdefault(check.reason if check.status == "unused" else check.name, []).append(check)
    for first, *others in entries.values():
        name, reason = first.name, first.reason
        if others:
            names = ", ".join(check.name for check in (first, *others))
            name, reason = "fast paths", f"{names} ({reason.replace('it needs', 'each needs')})"
        head = f"{first.status:<8} {name + ':':<{_NAME_WIDTH}} "
        yield head + textwrap.indent(_wrapped(reason, _WIDTH - len(head)), " " * len(head)).strip()


def _wrapped(text: str, width: int = _WIDTH) -> str:
    """An indented line is a command to copy, and is left as it is."""
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    return "\n".join(line if line.startswith(" ") else wrapper.fill(line) for line in text.splitlines())


def _versions() -> dict[str, str]:
    versions = {"litlora": litlora.__version__, "Python": platform.python_version()}
    versions[platform.system()] = f"{platform.release()} {platform.machine()}"
    return versions | {name: found.version for name in _PACKAGES for found in metadata.distributions(name=name)}


def _redacted(text: str, token: str | None = None) -> str:
    """A shell reads `~` and `$USER` as what they replace, so a command in the text still works."""
    secrets = [value for name, value in os.environ.items() if _SECRET_NAME.search(name.upper())]
    for secret in (token, huggingface_hub.get_token(), *secrets):
        if secret and (secret == token or len(secret) >= _SHORTEST_SECRET):
            text = text.replace(secret, "***")
    text = re.sub(r"\bhf_[A-Za-z0-9]{20,}|(?<=://)[^/\s]+(?=@)", "***", text)
    home = os.path.expanduser("~")
    for path in sorted({home.rstrip("/"), os.path.realpath(home).rstrip("/")} - {""}, key=len, reverse=True):
        text = re.sub(rf"{re.escape(path)}(?![\w-])", "~", text)
    with contextlib.suppress(KeyError, OSError):  # A container's user may have no name.
        text = re.sub(rf"(?<![^\W_]){re.escape(getpass.getuser())}(?![^\W_])", "$USER", text)
    return text
