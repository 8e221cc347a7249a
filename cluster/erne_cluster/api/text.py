"""From tokens to the text that a client may see."""

from collections.abc import Sequence

from tokenizers.decoders import DecodeStream

from erne_workers.models.tokenizer import Tokenizer

_CONTEXT_TOKENS = 4  # some tokenizers spell a token differently at the start of a text


class Detokenizer:
    """A character that is split over tokens comes out once, when it is whole."""

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int], skip_special_tokens: bool) -> None:
        self._tokenizer, self._skip = tokenizer.backend_tokenizer, skip_special_tokens
        context = list(before[-_CONTEXT_TOKENS:])
        if self._tokenizer.decode(context, self._skip).endswith("\ufffd"):
            context = []  # or the stream would repeat it all, once the character is whole
        self._stream = DecodeStream(context, self._skip)
        self._held: list[int] = []

    def step(self, token: int) -> str:
        self._held.append(token)
        try:
            piece = self._stream.step(self._tokenizer, token)
        except Exception:  # tokenizers' own error, when a later byte changes text that has already left
            self._stream = DecodeStream([], self._skip)
            return self.flush()
        if piece is not None:
            self._held.clear()
        return piece or ""

    def flush(self) -> str:
        held, self._held = self._held, []
        return str(self._tokenizer.decode(held, self._skip))


class StopMatcher:
    """Passes text on, holding back whatever might turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str], include_stop: bool = False) -> None:
        self._stops, self._include = stops, include_stop
        self._held = ""
        self.stopped = False

    def feed(self, piece: str, armed: bool = True) -> str:
        """The stop string that ends first wins, however the text is cut up. Unless `armed`, none does."""
        text, seen = self._held + piece, len(self._held)
        starts = [(text.find(stop, max(0, seen - len(stop) + 1)), stop) for stop in self._stops if armed]
        if found := [(start + len(stop), start) for start, stop in starts if start >= 0]:
            end, start = min(found)
            self._held, self.stopped = "", True
            return text[: end if self._include else start]
        safe = min((self._partial_start(text, stop) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    @staticmethod
    def _partial_start(text: str, stop: str) -> int:
        start = text.find(stop[0], max(0, len(text) - len(stop) + 1))
        while start >= 0 and not stop.startswith(text[start:]):
            start = text.find(stop[0], start + 1)
        return len(text) if start < 0 else start

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
