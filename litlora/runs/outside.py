"""Preparing a resumed run's data with the date and the chat template that the run started with."""

import contextlib
import os
from collections.abc import Callable, Iterator
from datetime import datetime, timedelta
from pathlib import Path

from litlora.chat_format.template import has_default, with_defaults
from litlora.checkpoint.folder import WeightedCheckpoint
from litlora.data.prepare import PreparedData, TemplateState
from litlora.errors import InputError
from litlora.options.run import FinetuneOptions
from litlora.runs.folder import runs_of
from litlora.runs.identity import Identity
from litlora.runs.state import newest_state, recorded_identity


def prepare_as_begun(
    options: FinetuneOptions,
    prepare: Callable[[TemplateState], PreparedData],
    weights: Callable[[], WeightedCheckpoint],
) -> PreparedData:
    """The data of the run in `out_dir` that these options continue. Without one, the data as a new run gets it."""
    candidates = list(_candidates(options)) if options.resume else []
    new: PreparedData | None = None
    for index, (_, outside) in enumerate(candidates):
        if any(outside == earlier for _, earlier in candidates[:index]):
            continue
        if new and not new.outside.times and outside.template in (None, new.outside.template):
            continue  # It would give the same tokens.
        with contextlib.suppress(InputError):  # Another run's template may not suit this data.
            data = prepare(outside)
            if data.is_current:
                new = data
            for saved in (saved for saved, other in candidates if other == outside):
                if saved.has_tokens(data.train, data.val) and (data.is_current or saved.weights == weights().digest):
                    return data
    return new or prepare(TemplateState())


def _candidates(options: FinetuneOptions) -> Iterator[tuple[Identity, TemplateState]]:
    for run in runs_of(Path(options.out_dir).expanduser().resolve()):
        with contextlib.suppress(OSError, InputError):  # Claiming the folder says what is wrong with it.
            state = newest_state(run.folder)[0]
            saved = state.identity if state else recorded_identity(run)
            if saved.outside is not None:
                keeps_template = state is not None and _asks_for_the_same_template(options, saved)
                template, times = saved.outside["template"] if keeps_template else None, saved.outside["times"]
                yield saved, TemplateState(template, times)
                if template and "reasoning_effort" in template and not has_default(template, "reasoning_effort"):
                    # litlora 0.3 did not raise an effort of none for rows with reasoning.
                    yield saved, TemplateState(with_defaults(template, {"reasoning_effort": "none"}), times)
                continue
            # litlora 0.2 kept only the moment at which the data was ready, perhaps in another time zone.
            started = run.record.get("started") or (state.folder if state else run.folder).stat().st_mtime
            for days in (0, -1, 1):
                yield saved, TemplateState(now=datetime.fromtimestamp(started) + timedelta(days))


def _asks_for_the_same_template(options: FinetuneOptions, saved: Identity) -> bool:
    def absolute(path: str | None) -> str | None:
        return path and os.path.abspath(os.path.expanduser(path))

    return absolute(options.data.chat_template) == absolute(saved.options.get("data.chat_template")) and all(
        getattr(options.data, name) == saved.options.get(f"data.{name}") for name in ("prompt_style", "template_kwargs")
    )
