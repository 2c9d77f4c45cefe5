"""Turning a growing list of tokens into text, and watching it for stop strings."""

from collections.abc import Callable
from typing import NamedTuple

Decode = Callable[[list[int]], str]

# What a decoder makes of the bytes of an unfinished character.
INCOMPLETE = "\ufffd"
# A character is at most four bytes, and so at most four tokens.
CONTEXT_TOKENS = 4


class Thought(NamedTuple):
    """How to tell that a reply is in its opening thought."""

    start: str  # empty if the prompt has opened it
    ends: list[str]
    closing: list[int]  # the tokens that end it when its budget is spent


class Markup(NamedTuple):
    """What a chat reply has that plain text does not."""

    markers: frozenset[int] = frozenset()  # special tokens that stay in the text
    thought: Thought | None = None


class Transcript:
    """Each token is decoded after the few before it, since they decide its leading space and may
    hold the start of its character. The cost of a token does not grow with the text."""

    def __init__(
        self, decode: Decode, prompt: list[int], stops: list[str], thought: Thought | None = None
    ) -> None:
        self._decode = decode
        self._stops = stops
        # What has to pass before stop strings count: a thought's start, its end, and newlines.
        self._start, self._ends = (thought.start, thought.ends) if thought and stops else ("", [])
        self._is_after_thought = False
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
        if self._ends or self._is_after_thought:
            if not self._pass_thought():
                return None
            checked = 0
        if may_stop and (stop := self._cut_at_stop(checked)):
            return stop
        self._release_all_but(self._stops)
        return None

    def close(self) -> None:
        self._released.append(self._held + self._decode(self._window)[self._taken :])
        self._held, self._window = "", []

    def _pass_thought(self) -> bool:
        """Releases what belongs to the thought. True once the text after it has begun."""
        if self._start:
            begun = self._held.lstrip()
            if not begun.startswith(self._start):
                self._ends = self._ends if self._start.startswith(begun) else []
                return not self._ends
            self._start = ""
        if self._ends:
            if not (ends := [at + len(x) for x in self._ends if (at := self._held.find(x)) >= 0]):
                self._release_all_but(self._ends)
                return False
            self._release(min(ends))
        self._release(len(self._held) - len(self._held.lstrip("\n")))
        self._ends, self._is_after_thought = [], not self._held
        return bool(self._held)

    def _release_all_but(self, strings: list[str]) -> None:
        """Holds back only what may turn out to begin one of them."""
        held, longest = self._held, max(map(len, strings), default=0)
        starts = range(max(0, len(held) - longest + 1), len(held))
        begun = (at for at in starts if any(each.startswith(held[at:]) for each in strings))
        self._release(next(begun, len(held)))

    def _release(self, count: int) -> None:
        self._released.append(self._held[:count])
        self._held = self._held[count:]

    def _cut_at_stop(self, checked: int) -> str | None:
        starts = {s: self._held.find(s, max(0, checked - len(s) + 1)) for s in self._stops}
        found = [stop for stop, start in starts.items() if start >= 0]
        if not found:
            return None
        first = min(found, key=starts.__getitem__)
        self._held, self._window = self._held[: starts[first]], []
        return first
