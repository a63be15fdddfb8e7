"""A row's fields that keep text out of the loss: labels that reject the row, and masks over its turns."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from litlora.chat_format.dialects import KEYS, ROLES, Fields, simplified
from litlora.chat_format.json_text import parse_if_json
from litlora.chat_format.masks import as_flag, may_be_mask, names_the_loss
from litlora.chat_format.messages import role_of
from litlora.data.schema import LABELS, VERDICT
from litlora.errors import DataError

UNDESIRABLE = "the label is false, which marks an answer to avoid"
_REJECTING_WORDS = ("false", "undesirable")
_MOST_CLASS_NAMES = 20  # A column with more different answers than this holds free text.
_NAMES_THE_TRAINED = re.compile("trainon|totrain|losson|lossmask")
_POSITION = "(last|final|first)"
_PICKS_TURNS = re.compile(
    f"{_POSITION}.*only|only.*{_POSITION}|train{_POSITION}|(skip|ignore|exclude|learn).*(turn|round|history)"
)


def rejects_row(value: Any) -> bool:
    """Whether this label marks an answer to avoid, as in KTO data."""
    return as_flag(value) is False or str(value).strip().lower() in (*_REJECTING_WORDS, "-1", "-1.0")


def may_be_class(name: str, value: Any) -> bool:
    """Whether a label that would reject its row could also be a class or a measurement."""
    return simplified(name) in ("label", "weight") and str(value).strip().lower() not in _REJECTING_WORDS


def holds_classes(name: str, answer_field: str, column: Iterable[tuple[Any, str]]) -> bool:
    """Whether the field `name` is data, and not a verdict on each answer. `column` has each row's value and answer."""
    if simplified(answer_field).startswith(simplified(name)):  # Such as `label_text`
        return True
    rejecting, answers = set(), Counter[tuple[str, bool]]()
    for value, answer in column:
        if rejected := rejects_row(value):
            rejecting.add(as_flag(value))  # False for 0, and None for -1
        if len(rejecting) > 1 or not (rejected or as_flag(value) or str(value).lower() == "desirable"):
            if simplified(name) == "label":
                return True
            raise _unclear_label(name, f"is {value!r:.30} in another row")
        if len(answers) <= _MOST_CLASS_NAMES:
            answers[answer, rejected] += 1
    repeats = [count for (_, rejected), count in answers.items() if rejected]
    has_one_label_each = len({answer for answer, _ in answers}) == len(answers)
    if len(answers) <= _MOST_CLASS_NAMES and has_one_label_each and sum(repeats) >= 2 * len(repeats) > 0:
        raise _unclear_label(name, "follows from the answer, as a class does")
    return False


def apply_row_mask(turns: list[Fields], name: str, value: Any) -> list[Fields]:
    """Give weight 0 to the turns that the field masks. Returns `turns` itself if the field is no mask."""
    simple, value = simplified(name), parse_if_json(value)
    meaning = "train" if simple in LABELS else KEYS.get(simple) or KEYS.get(simple.removesuffix("s"))
    if not isinstance(value, list):
        if not _is_harmless(simple, meaning, value):
            raise _unclear_mask(name)
        return turns
    flags = list(map(as_flag, value))
    is_numeric = names_the_loss(simple) and all(isinstance(item, int | float) for item in value)
    if not flags or (None in flags and not (is_numeric or _NAMES_THE_TRAINED.search(simple))):
        return turns
    is_answer = [role_of(turn) in ("assistant", "call") for turn in turns]
    places = [index for index in range(len(turns)) if is_answer[index] or len(flags) == len(turns)]
    if None in flags or meaning not in ("train", "mask") or len(flags) != len(places):
        raise _unclear_mask(name)
    # Tools differ on whether a `mask` of 1 is trained. It is not, if the prompts have it.
    prompts = [flag for index, flag in zip(places, flags, strict=True) if not is_answer[index]]
    if simple in ("mask", "masks") and not (prompts and all(prompts)):
        raise _unclear_mask(name)
    masked = {index for index, flag in zip(places, flags, strict=True) if flag == (meaning == "mask")}
    return [turn | {"weight": 0} if index in masked else turn for index, turn in enumerate(turns)]


def refuse_unread_masks(unused: Fields, turn_counts: Collection[int], outer: str = "") -> None:
    """Stop at an unused field, also a nested one, that may choose among a conversation's answers."""
    for name, cell in unused.items():
        simple, value = simplified(name), parse_if_json(cell)
        if isinstance(value, dict):
            refuse_unread_masks(value, turn_counts, f"{outer}{name}.")
        elif value and as_flag(value) is not False and _may_pick_turns(simple, value, turn_counts):
            raise _unclear_mask(outer + name)


def _may_pick_turns(simple: str, value: Any, turn_counts: Collection[int]) -> bool:
    if _PICKS_TURNS.search(simple) or _NAMES_THE_TRAINED.search(simple):
        return True
    if isinstance(value, list):
        are_flags = all(as_flag(item) is not None for item in value)
        return are_flags and (len(value) in turn_counts or may_be_mask(simple, value))
    # Such as ms-swift's `loss_scale: last_round`
    return names_the_loss(simple) and re.fullmatch(rf"{_POSITION}([_+-]\S+)?", str(value)) is not None


def _is_harmless(simple: str, meaning: str | None, value: Any) -> bool:
    """Whether a single value for the row masks nothing. Labels that reject the row are checked earlier."""
    if value in (None, "") or not names_the_loss(simple) or simple in VERDICT:
        return True
    if meaning == "mask":  # NeMo names the speaker that is not trained.
        return not as_flag(value) and ROLES.get(simplified(str(value))) != "assistant"
    if meaning == "train":
        return as_flag(value) is not False
    return not (_NAMES_THE_TRAINED.search(simple) or ("mask" in simple and as_flag(value)))


def _unclear_label(name: str, why: str) -> DataError:
    return DataError(
        f"Can't tell whether {name!r} marks this answer as one to avoid, since it {why}. "
        "Give --data.skip_by_label false to train on every row, or true to skip those with 0 or -1."
    )


def _unclear_mask(name: str) -> DataError:
    return DataError(
        f"The field {name!r:.60} may say which turns are trained, but litlora can't read it as a mask. Make it "
        "`loss_mask`, a list with 1 for each turn to train on and 0 for every other, or else remove it."
    )
