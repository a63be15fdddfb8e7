"""An answer's tokens to its text, as they come."""

from collections.abc import Collection, Sequence

from litlora.checkpoint.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # What the bytes of an unfinished character decode to.


class AnswerText:
    """Gives text out only once it is final: whole characters, and nothing that may turn out to begin a stop text."""

    def __init__(
        self, tokenizer: Tokenizer, stops: Collection[str], before: Sequence[int] = (), skip: str = ""
    ) -> None:
        """The answer continues the tokens `before`, and `skip` is dropped if it begins with that."""
        self.text, self.tokens, self.stopped = "", 0, False
        self._tokenizer, self._stops, self._skip = tokenizer, stops, skip
        # Alone, a token may decode differently: SentencePiece drops a first space.
        self._decoded, self._waiting = list(before), list[int]()
        self._held = ""

    def add(self, token: int) -> str:
        if token in self._tokenizer.stop_ids:
            self.stopped = True
            return self.finish()
        self.tokens += 1
        self._waiting.append(token)
        return self._release(final=False)

    def finish(self) -> str:
        return self._release(final=True)

    def _release(self, final: bool) -> str:
        known, text = (self._tokenizer.decode(ids) for ids in (self._decoded, self._decoded + self._waiting))
        if final or (len(text) > len(known) and not text.endswith(_BROKEN)):
            self._held += text[len(known) :] if text.startswith(known) else self._tokenizer.decode(self._waiting)
            self._decoded, self._waiting = self._waiting, []
        if self._held:
            self._held, self._skip = self._held.removeprefix(self._skip), ""
        if found := [self._held.index(stop) for stop in self._stops if stop in self._held]:
            self._held, self.stopped, final = self._held[: min(found)], True, True
        beginnings = (stop[:size] for stop in self._stops for size in range(1, len(stop)))
        end = len(self._held) - (0 if final else max(map(len, filter(self._held.endswith, beginnings)), default=0))
        released, self._held = self._held[:end], self._held[end:]
        self.text += released
        return released
