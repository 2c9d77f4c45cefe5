"""Turning a growing list of tokens into text, and watching it for stop strings."""

from collections.abc import Callable

Decode = Callable[[list[int]], str]

# What a decoder makes of the bytes of an unfinished character.
INCOMPLETE = "\ufffd"
# A character is at most four bytes, and so at most four tokens.
CONTEXT_TOKENS = 4


class Transcript:
    """Each token is decoded after the few before it, since they decide its leading space and may
    hold the start of its character. The cost of a token does not grow with the text."""

    def __init__(self, decode: Decode, prompt: list[int], stops: list[str]) -> None:
        self._decode = decode
        self._stops = stops
        self._overlap = max(map(len, stops), default=1) - 1
        endings = (prompt[-count:] for count in range(1, CONTEXT_TOKENS + 1))
        self._window = next((end for end in endings if INCOMPLETE not in decode(end)), [])
        self._context = len(self._window)  # tokens of the window whose text is complete
        self._taken = len(decode(self._window))  # characters of its text that are accounted for
        self._released: list[str] = []
        self._num_read = 0
        self._held = ""  # a stop string might yet begin in here

    @property
    def text(self) -> str:
        return "".join(self._released) + self._held

    def read(self) -> str:
        """The text since the last call that no stop string can take back."""
        fresh, self._num_read = self._released[self._num_read :], len(self._released)
        return "".join(fresh)

    def add(self, token: int, may_stop: bool) -> str | None:
        """Returns the stop string that the token completes, if any, and cuts the text before it."""
        self._window.append(token)
        decoded = self._decode(self._window)
        complete = decoded.rstrip(INCOMPLETE)
        checked = len(self._held)
        self._held += complete[self._taken :]
        if complete == decoded and len(decoded) > self._taken:
            del self._window[: self._context]
            self._context, self._taken = len(self._window), len(self._decode(self._window))
        elif decoded == complete and not self._decode([token, token]):
            self._window.pop()  # a skipped special token, of which there may be no end
        else:
            self._taken = max(self._taken, len(complete))
        if may_stop and (stop := self._cut_at_stop(checked)):
            return stop
        settled = max(0, len(self._held) - self._overlap)
        self._released.append(self._held[:settled])
        self._held = self._held[settled:]
        return None

    def close(self) -> None:
        self._released.append(self._held + self._decode(self._window)[self._taken :])
        self._held, self._window = "", []

    def _cut_at_stop(self, checked: int) -> str | None:
        starts = {s: self._held.find(s, max(0, checked - len(s) + 1)) for s in self._stops}
        found = [stop for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        first = min(found, key=starts.__getitem__)
        self._held, self._window = self._held[: starts[first]], []
        return first
