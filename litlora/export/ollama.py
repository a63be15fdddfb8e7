"""A Modelfile for Ollama, whose prompt templates are in Go's language and not in Jinja."""

import json
import re

from litlora.checkpoint.template import TemplateRefusal
from litlora.checkpoint.tokenizer import Tokenizer

_MARK = re.compile("Litlora[A-Z]")
_SYSTEM, _QUESTION, _ANSWER, _FOLLOW_UP = (
    {"role": role, "content": f"Litlora{letter}"}
    for role, letter in zip(("system", "user", "assistant", "user"), "SQAF", strict=True)
)


def modelfile(base: str, adapter: str, tokenizer: Tokenizer) -> str:
    stops = sorted({tokenizer.decode([token]) for token in tokenizer.stop_ids})
    lines = [f"FROM {base}", f"ADAPTER {adapter}", f'TEMPLATE """{go_template(tokenizer)}"""']
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if stop and stop.isprintable() and '"' not in stop]
    return "\n".join(lines) + "\n"


def go_template(tokenizer: Tokenizer) -> str:
    """The text that the trained template puts around each turn, found by rendering marks in place of the turns."""
    plain = _between(tokenizer, _QUESTION)
    if plain is None:
        return "{{ .Prompt }}"
    opening, cue = plain
    # Where a template takes no system prompt or no second turn, that text leads into the question.
    before_system, after_system, _ = _between(tokenizer, _SYSTEM, _QUESTION) or (opening, "\n\n", cue)
    _, to_answer, to_question, _ = _between(tokenizer, _QUESTION, _ANSWER, _FOLLOW_UP) or ("", cue, "\n\n", cue)
    return (
        f"{{{{ if .System }}}}{_literal(before_system)}{{{{ .System }}}}{_literal(after_system)}"
        f"{{{{ else }}}}{_literal(opening)}{{{{ end }}}}"
        "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        '{{ if eq .Role "user" }}{{ .Content }}'
        f"{{{{ if $last }}}}{_literal(cue)}{{{{ else }}}}{_literal(to_answer)}{{{{ end }}}}"
        '{{ else if eq .Role "assistant" }}{{ .Content }}'
        f"{{{{ if not $last }}}}{_literal(to_question)}{{{{ end }}}}{{{{ end }}}}{{{{ end }}}}"
    )


def rewrites_prompts(tokenizer: Tokenizer) -> bool:
    """Does the template do more to a prompt than surround it, as Alpaca's does with a second paragraph?"""
    two_paragraphs = _between(tokenizer, {"role": "user", "content": "LitloraQ\n\nLitloraF"})
    plain = _between(tokenizer, _QUESTION)
    return tokenizer.template is not None and (plain is None or two_paragraphs != [plain[0], "\n\n", plain[1]])


def _between(tokenizer: Tokenizer, *messages: dict[str, str]) -> list[str] | None:
    """The text before, between and after the marks, or None unless each comes out once and in order."""
    if tokenizer.template is None:
        return None
    try:
        text = tokenizer.template.render(list(messages), None, add_generation_prompt=True)
    except TemplateRefusal:
        return None
    if _MARK.findall(text) != _MARK.findall(" ".join(message["content"] for message in messages)):
        return None
    return _MARK.split(text.removeprefix(tokenizer.bos))  # Ollama adds BOS itself.


def _literal(text: str) -> str:
    """A JSON string is also a Go string. With its quotes as hex, no text can end the Modelfile's own quoting."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', r"\x22")
    return f'{{{{ "{escaped}" }}}}'
