"""`litlora serve`."""

import copy
import importlib.util
import os
import socket
from pathlib import Path

from typing_extensions import Unpack

from litlora.commands.load import loaded
from litlora.commands.terminal import warn
from litlora.errors import OptionError
from litlora.generation.engine import max_length
from litlora.inference.llm import LLM, open_adapter
from litlora.inference.source import ModelSource
from litlora.options.keywords import ServeKeywords
from litlora.options.parser import PathLike, check_options
from litlora.options.serve import ServeOptions

_BASE = "base"


def serve(checkpoint_dir: PathLike, **options: Unpack[ServeKeywords]) -> None:
    """Answer OpenAI's API with a run's adapter, its base model and further adapters, until interrupted.

    Args:
        **options: Those of `litlora serve --help all`.
    """
    settings = check_options(ServeOptions, {"checkpoint_dir": checkpoint_dir, **options})
    if not all(map(importlib.util.find_spec, ("fastapi", "uvicorn"))):
        raise OptionError("Serving needs FastAPI and uvicorn. Install them with `pip install 'litlora[serve]'`.")
    from litlora.server.app import Server, make_app
    from litlora.server.guard import Guard
    from litlora.server.worker import Worker

    api_key = _api_key(settings)
    source = ModelSource.open(settings.checkpoint_dir, settings.base_model, settings.access_token)
    name = _checked_name(source, settings)
    with _listen(settings, has_key=api_key is not None) as listener, loaded(source, settings) as llm:
        models = {name: llm} | {other: _with_adapter(llm, path) for other, path in settings.named_adapters}
        models |= {_BASE: llm.base} if source.adapter else {}
        context = _context(llm, settings)
        with Worker(llm.engine(settings.batch_size)) as worker:
            app = make_app(models, worker, context, settings.batch_size + settings.max_queue)
            server = Server(Guard(app, api_key, int(settings.max_body_mib * 2**20), settings.host), worker)
            host = f"[{settings.host}]" if ":" in settings.host else settings.host
            warn(
                f"Serving {', '.join(models)} at http://{host}:{listener.getsockname()[1]}/v1\n"
                f"The context is {context:,} tokens. Requests need {'the' if api_key else 'no'} API key. Ctrl-C stops."
            )
            server.run([listener])


def _api_key(settings: ServeOptions) -> str | None:
    key = os.environ.get("LITLORA_API_KEY") if settings.api_key is None else settings.api_key
    if key is not None and not (key.strip() and key.isascii() and key.strip().isprintable()):
        raise OptionError("The API key is empty, or not printable ASCII. Correct api_key or LITLORA_API_KEY.")
    return key and key.strip()


def _checked_name(source: ModelSource, settings: ServeOptions) -> str:
    """That of the first model. All adapters are opened here, so that a wrong path shows before any weights load."""
    name = settings.name or Path(os.path.abspath(settings.checkpoint_dir)).name
    names = [name, *(other for other, _ in settings.named_adapters), *([_BASE] if source.adapter else [])]
    if twice := next((each for each in names if names.count(each) > 1), None):
        raise OptionError(f"Two models would be called {twice!r}. Rename one with --name, or in --adapters.")
    for _, path in settings.named_adapters:
        open_adapter(path)
    if (settings.max_context or 0) > (most := max_length(source.checkpoint.config)):
        raise OptionError(f"max_context is {settings.max_context:,}, but the model's context is {most:,}. Lower it.")
    return name


def _listen(settings: ServeOptions, has_key: bool) -> socket.socket:
    from litlora.server.guard import is_loopback

    try:
        family, *_, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if not has_key and not is_loopback(str(address[0])):
            raise OptionError(f"Other machines can reach {settings.host}, so it needs a key. Set LITLORA_API_KEY.")
        return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, UnicodeError) as error:
        raise OptionError(
            f"Can't listen on {settings.host!r}, port {settings.port}: {error}. Choose another --host or --port."
        ) from None


def _with_adapter(llm: LLM, path: str) -> LLM:
    other = copy.copy(llm)
    other.load_adapter(path)
    return other


def _context(llm: LLM, settings: ServeOptions) -> int:
    fitting = llm.device_map.cached_tokens - llm.device_map.state_tokens
    if (settings.max_context or 0) > fitting:
        raise OptionError(f"max_context is {settings.max_context:,}, but only {fitting:,} tokens fit in memory.")
    return settings.max_context or min(max_length(llm.model.config), fitting)
