"""Rendered text to examples: tokenising, masking by character offsets, and fitting the length limit."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby
from operator import itemgetter

from tokenizers import Encoding

from litlora.chat_format.tokenizer import Tokenizer
from litlora.data.examples import Example, ExampleStore, TracedExamples, answered, digest
from litlora.data.preference_rows import IDENTICAL
from litlora.data.render import Rendered, RenderedText
from litlora.data.stats import DataStats

BATCH_CHARACTERS = 250_000
_START, _END = itemgetter(0), itemgetter(1)
_Batch = list[tuple[int, Rendered]]


def tokenize(
    rows: Iterable[tuple[int, Rendered]], tokenizer: Tokenizer, max_length: int, stats: DataStats
) -> TracedExamples:
    store = ExampleStore()
    bos = tokenizer.encode(tokenizer.bos)
    limit = f"--train.max_seq_length {max_length}"
    stop = tokenizer.encode(tokenizer.eos)[-1:]
    for number, of_row in groupby(_encode(rows, tokenizer), key=itemgetter(0)):
        sides = [(rendered, encodings) for _, rendered, encodings in of_row]  # A pair has two.
        first, encodings = sides[0]
        if first.prompt is None:
            ids = [*first.opening, *(token for piece in encodings for token in piece.ids)]
            windows = list(_windows(ids, bos, max_length))
            # Each window counts as a row, or a book would be a single optimizer step.
            for window in windows:
                store.add_row(number, digest(array("i", window.ids).tobytes()), [window])
            if len(windows) > 1:
                stats.remarks[f"the text is longer than {limit} and continues in further windows"].append(number)
            if not windows:
                stats.skipped["the text is a single token"].append(number)
            continue
        masked = [
            _mask(sample, encoding, side.opening) if sample.spans else answered([*side.opening, *encoding.ids], stop)
            for side, encodings in sides
            for sample, encoding in zip(side.samples, encodings, strict=True)
        ]
        fitted = [example for uncut in masked if (example := _fit(uncut, max_length))]
        if len(fitted) < len(sides):
            stats.skipped[f"the prompt leaves no room for an answer in {limit}"].append(number)
            continue
        if len(sides) == 2 and fitted[0].ids == fitted[1].ids:
            stats.skipped[IDENTICAL + f" up to {limit}" * (masked[0].ids != masked[1].ids)].append(number)
            continue
        values = [side.value for side, _ in sides if side.value is not None]
        store.add_row(number, digest(first.prompt.encode()), fitted, values)
        lost = [start for example in masked for start, end in example.ranges if end > max_length]
        if lost and min(lost) < max_length:
            stats.remarks[f"an answer is cut at {limit} and gets no stop token"].append(number)
        elif lost or not all(side.is_complete for side, _ in sides):
            stats.remarks[f"the last turns are left out, since they are past {limit}"].append(number)
    return store.finish()


def _encode(
    rows: Iterable[tuple[int, Rendered]], tokenizer: Tokenizer
) -> Iterator[tuple[int, Rendered, list[Encoding]]]:
    """The tokenizer releases the GIL, so one batch is encoded while Python renders the next."""

    def encode(batch: _Batch) -> list[tuple[int, Rendered, list[Encoding]]]:
        texts = [sample.text for _, rendered in batch if not rendered.encode for sample in rendered.samples]
        encodings = iter(tokenizer.backend.encode_batch(texts, add_special_tokens=False))
        return [
            (number, row, [row.encode(sample.text) if row.encode else next(encodings) for sample in row.samples])
            for number, row in batch
        ]

    with ThreadPoolExecutor(max_workers=1) as worker:
        pending = worker.submit(encode, [])
        for batch in _batches(rows):
            done, pending = pending, worker.submit(encode, batch)
            yield from done.result()
        yield from pending.result()


def _batches(rows: Iterable[tuple[int, Rendered]]) -> Iterator[_Batch]:
    batch: _Batch = []
    size = 0
    for row in rows:
        batch.append(row)
        size += sum([len(sample.text) for sample in row[1].samples])
        if size > BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch


def _mask(sample: RenderedText, encoding: Encoding, opening: tuple[int, ...]) -> Example:
    """Every token that overlaps a span is trained, except an example's first, which nothing predicts."""
    ids, offsets = encoding.ids, encoding.offsets
    if opening:
        ids, offsets = [*opening, *ids], [(0, 0)] * len(opening) + offsets
    ranges = [
        (bisect_right(offsets, start, lo=1, key=_END), bisect_left(offsets, end, key=_START))
        for start, end in sample.spans
    ]
    return Example(ids, ranges, bisect_right(offsets, sample.answer_start, lo=1, key=_END))


def _fit(example: Example, max_length: int) -> Example | None:
    ids, ranges, answer_start = example
    ranges = [(start, min(end, max_length)) for start, end in ranges if start < min(end, max_length)]
    if not ranges:
        return None
    return Example(ids if len(ids) <= max_length else ids[: ranges[-1][1]], ranges, answer_start)


def _windows(ids: list[int], bos: list[int], max_length: int) -> Iterator[Example]:
    """A later window opens with BOS and the last token of the one before, so that every token is trained once."""
    start, context = 1, ids[:1]
    while start < len(ids):
        context = context[-(max_length - 1) :]
        stop = min(len(ids), start + max_length - len(context))
        yield Example(context + ids[start:stop], [(len(context), len(context) + stop - start)])
        start, context = stop, [*bos, ids[stop - 1]]
