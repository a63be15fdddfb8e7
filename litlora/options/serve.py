"""The options of `serve`."""

from dataclasses import dataclass, field

from litlora.errors import OptionError, require_positive, require_range
from litlora.options.inference import ModelOptions


@dataclass(frozen=True)
class ServeOptions(ModelOptions):
    """What is served, to whom, and within which limits."""

    name: str | None = None
    """What requests call the model. Default: the last part of its path. An adapter's base model is `base`."""
    adapters: str | list[str] | None = None
    """Another adapter of the same base model, as `NAME=RUN`. Repeat the flag for several."""
    host: str = "127.0.0.1"
    """The address to listen on. Any but a loopback address needs `api_key`."""
    port: int = 8000
    """0 takes any free port."""
    api_key: str | None = field(default=None, repr=False)
    """The bearer token that requests must have. Default: `LITLORA_API_KEY`, which other users of the machine can't see
    in its list of processes."""
    batch_size: int = 64
    """The most answers that are generated at once, as far as they fit in memory."""
    max_queue: int = 256
    """The most answers that wait beyond those. Further requests get status 429."""
    max_context: int | None = None
    """The most tokens of a prompt and its answer. Default: the model's context, or what fits in memory."""
    max_body_mib: float = 4.0
    """The size of the largest request. A larger one gets status 413."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_range("port", self.port, 0, below=2**16)
        require_range("max_queue", self.max_queue, 0)
        for name in ("batch_size", "max_context", "max_body_mib"):
            require_positive(name, getattr(self, name))
        for entry in self._adapter_entries:
            if not all(entry.partition("=")):
                raise OptionError(f"adapters is {entry!r}. Give it as NAME=RUN, such as support=out/support.")

    @property
    def named_adapters(self) -> list[tuple[str, str]]:
        return [(name, path) for name, _, path in (entry.partition("=") for entry in self._adapter_entries)]

    @property
    def _adapter_entries(self) -> list[str]:
        return [self.adapters] if isinstance(self.adapters, str) else self.adapters or []
