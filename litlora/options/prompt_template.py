"""`data.prompt_template`: literal text with fields in braces, as in `Classify: {text}`."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from string import Formatter

from litlora.errors import OptionError


@dataclass(frozen=True)
class PromptTemplate:
    pieces: tuple[tuple[str, str | None], ...]  # Literal text, and the field that follows it

    @property
    def fields(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.pieces if name is not None))

    def fill(self, values: Mapping[str, str]) -> str:
        """Unlike `str.format`, this never looks inside a value."""
        return "".join(text + ("" if name is None else values[name]) for text, name in self.pieces)


@lru_cache(maxsize=32)
def parse_template(source: str) -> PromptTemplate:
    remedy = "Put only a field's name in braces, as in 'Classify: {text}', and write a brace itself as {{ or }}."
    try:
        parsed = list(Formatter().parse(source))
    except ValueError:
        raise OptionError(f"--data.prompt_template has a brace without its partner. {remedy}") from None
    for _, name, spec, conversion in parsed:
        if name is not None and (spec or conversion or not name.strip() or "[" in name or ".__" in name):
            raise OptionError(f"--data.prompt_template has more or less than a name in its {{{name:.40}...}}. {remedy}")
    template = PromptTemplate(tuple((text, name) for text, name, _, _ in parsed))
    if not template.fields:
        raise OptionError(f"--data.prompt_template names no field, so every row would get the same prompt. {remedy}")
    return template
