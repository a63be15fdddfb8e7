"""The built-in rewards. Each scores one answer, given the data's own answer to that prompt."""

import json
import re
from collections.abc import Callable
from fractions import Fraction

_DECIMAL = r"(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{1,3}(?!\d))?"
_NUMBER = re.compile(rf"((?<![\w)])-)?(?:\\[dt]?frac{{(-?{_DECIMAL})}}{{({_DECIMAL})}}|({_DECIMAL})(?:/({_DECIMAL}))?)")
_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)


def exact_match(answer: str, expected: str) -> bool:
    return _without_reasoning(answer) == _without_reasoning(expected)


def final_number(answer: str, expected: str) -> bool:
    return last_number(answer) == last_number(expected)


def valid_json(answer: str, expected: str) -> bool:
    """An object or a list, perhaps in a code fence. A bare number is JSON too, and the model would learn just that."""
    text = _without_reasoning(answer)
    try:
        value = json.loads(fenced[1] if (fenced := _FENCE.fullmatch(text)) else text, parse_constant=int)  # Not NaN
    except (ValueError, RecursionError):
        return False
    return isinstance(value, dict | list)


def last_number(text: str) -> Fraction | None:
    try:
        sign, *parts = _NUMBER.findall(_without_reasoning(text).replace("\N{MINUS SIGN}", "-"))[-1]
        above, *below = (Fraction(part.replace(",", "")) for part in parts if part)
        return (-above if sign else above) / (below[0] if below else 1)
    except (IndexError, ZeroDivisionError, ValueError):  # The last is for thousands of digits.
        return None


def _without_reasoning(text: str) -> str:
    return text.rpartition("</think>")[2].strip()


BUILT_IN: dict[str, Callable[[str, str], bool]] = {
    reward.__name__: reward for reward in (exact_match, final_number, valid_json)
}
