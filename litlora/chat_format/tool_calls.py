"""Finding the function calls in an answer, however its template spells them, and comparing answers."""

import ast
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

Call = tuple[str, dict[str, Any]]
Found = tuple[int, int, str, Any]  # Where a call starts and ends, its name and its arguments

# What the calls of an answer begin with
CALL_OPENERS = (
    *("<tool_call>", "<|tool_call>", "<|tool_call_start|>", "<function_calls>", "<atem:function_calls>"),
    *("<function=", "<|python_tag|>", "[TOOL_CALLS]", "<\uff5ctool▁calls▁begin\uff5c>", "Tool call: "),
)
# How a thought opens and closes
THOUGHTS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>"}

_MARKUP = re.compile(
    "|".join(map(re.escape, CALL_OPENERS))
    + r"|</(?:tool_call|(?:atem:)?function_calls)>|<\|start\|>assistant|<\|\w+\|>|<\|channel\|>\w+|to=[\w.-]+"
    + r"|<\uff5ctool▁\S+?\uff5c>(?:function)?|```"
)
# Mistral's `name[ARGS]{...}`, gpt-oss's `to=functions.name ... {...}`, and DeepSeek's two forms.
_NAME_BEFORE = re.compile(
    r"(?:([\w.-]+)(?:(?:\[CALL_ID\]\w+)?\[ARGS\]|<\uff5ctool▁sep\uff5c>)"
    r"|(?:<\|channel\|>\w+ )?to=functions\.([\w.-]+)[^{]*|(?<=>)([\w.-]+)\n```json\s*)\Z"
)
# A call and one of its arguments, for templates that write values as bare text
_TAGGED = [
    (r"<function=([^>]+)>(.*?)</function>", r"<parameter=([^>]+)>\n?(.*?)\n?</parameter>"),
    (r'<atem:invoke name="([^"]+)">(.*?)</atem:invoke>', r'<atem:parameter name="([^"]+)">(.*?)</atem:parameter>'),
    (
        r"<tool_call>([\w.-]+)\s*(<arg_key>.*?)??</tool_call>",
        r"<arg_key>(.*?)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
]
_GEMMA_CALL = re.compile(r"<\|tool_call>call:([\w.-]+)(\{.*?\})<tool_call\|>", re.DOTALL)
_PYTHON_CALLS = re.compile(
    r"<\|tool_call_start\|>(.*?)<\|tool_call_end\|>|<function_calls>(.*?)</function_calls>", re.S
)
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}


def is_match(answer: str, expected: str) -> bool:
    """Ignores reasoning and outer spaces. Where calls are expected, only their names and arguments count."""
    answer, expected = _after_reasoning(answer), _after_reasoning(expected)
    calls = find_calls(expected)
    return _canonical(find_calls(answer)) == _canonical(calls) if calls else answer == expected


def find_calls(text: str, tools: Sequence[Mapping[str, Any]] | None = None) -> list[Call]:
    return split_calls(_after_reasoning(text), tools)[0]


def split_calls(text: str, tools: Sequence[Mapping[str, Any]] | None = None) -> tuple[list[Call], str]:
    """The calls, and what else the text says. The `tools` tell which bare values are strings."""
    for found in (_tagged_calls(text, tools or ()), _gemma_calls(text), _python_calls(text), _json_calls(text)):
        if calls := [call for call in found if isinstance(call[3], dict)]:
            starts, ends, names, arguments = zip(*calls, strict=True)
            between = (_MARKUP.sub("", text[a:b]) for a, b in zip((0, *ends), (*starts, len(text)), strict=True))
            rest = "\n".join(piece.strip() for piece in between if piece.strip("[],; \n"))
            return list(zip(names, arguments, strict=True)), rest
    return [], text


def _after_reasoning(text: str) -> str:
    for closer in (*THOUGHTS.values(), "<|channel|>final<|message|>", "to=user<|message|>"):
        text = text.rpartition(closer)[2]
    return text.strip()


def _json_calls(text: str) -> Iterator[Found]:
    end = 0
    while (start := text.find("{", end)) >= 0:
        try:
            value, stop = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
            continue
        function = value["function"] if isinstance(value.get("function"), dict) else value
        if named := _NAME_BEFORE.search(text, max(end, start - 200), start):
            yield named.start(), stop, next(filter(None, named.groups())), value
        elif isinstance(function.get("name"), str):
            yield start, stop, function["name"], _parsed(function.get("arguments", function.get("parameters")))
        end = stop


def _tagged_calls(text: str, tools: Sequence[Mapping[str, Any]]) -> Iterator[Found]:
    for call, argument in _TAGGED:
        for found in re.finditer(call, text, re.DOTALL):
            name, body = found[1], found[2] or ""
            pairs = re.findall(argument, body, re.DOTALL)
            arguments = {key: value if _takes_text(tools, name, key) else _parsed(value) for key, value in pairs}
            yield *found.span(), name, arguments or _parsed(body.strip() or "{}")


def _takes_text(tools: Sequence[Mapping[str, Any]], name: str, key: str) -> bool:
    functions = (tool.get("function", tool) for tool in tools)
    schema: Any = next((function for function in functions if function.get("name") == name), None)
    for step in ("parameters", "properties", key):
        schema = schema.get(step) if isinstance(schema, dict) else None
    if not isinstance(schema, dict):
        return False
    choices = schema["anyOf"] if isinstance(schema.get("anyOf"), list) else [schema]
    kinds = [choice.get("type") for choice in choices if isinstance(choice, dict)]
    return any(kind == "string" or (isinstance(kind, list) and "string" in kind) for kind in kinds)


def _gemma_calls(text: str) -> Iterator[Found]:
    """Its objects are JSON with bare keys, and with a token in place of the quotation marks."""
    for found in _GEMMA_CALL.finditer(text):
        pieces = [
            json.dumps(piece) if index % 2 else re.sub(r'([{,])\s*([^{}\[\],:"]+):', r'\1"\2":', piece)
            for index, piece in enumerate(found[2].split('<|"|>'))
        ]
        yield *found.span(), found[1], _parsed("".join(pieces))


def _python_calls(text: str) -> Iterator[Found]:
    """They are parsed, never run."""
    for found in _PYTHON_CALLS.finditer(text):
        try:
            lines: list[Any] = _JSONConstants().visit(ast.parse((found[1] or found[2] or "").strip())).body
            nodes = [node for line in lines for node in getattr(line.value, "elts", [line.value])]
            calls = [(ast.unparse(n.func), {k.arg: ast.literal_eval(k.value) for k in n.keywords}) for n in nodes]
            calls = json.loads(json.dumps(calls))
        except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
            continue
        if not any(node.args for node in nodes):
            yield from ((*found.span(), name, arguments) for name, arguments in calls)


class _JSONConstants(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.expr:
        return ast.Constant(_CONSTANTS[node.id]) if node.id in _CONSTANTS else node


def _parsed(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return _CONSTANTS.get(value, value)


def _canonical(calls: list[Call]) -> str:
    """Key order and 2.0 for 2 make no difference. Python's own equality would also take true for 1."""
    normalised = json.loads(
        json.dumps(calls), parse_float=lambda text: int(n) if (n := float(text)).is_integer() else n
    )
    return json.dumps(normalised, sort_keys=True)
