"""Where a thought begins and ends."""

from dataclasses import dataclass

from outrider.engine.chat.formats.base import pattern_of


@dataclass(frozen=True)
class Thinking:
    """A reply is `start`, a thought, `end`, `after`, and then the answer between its own marks."""

    start: str
    end: str
    after: str = ""
    before_answer: str = ""
    after_answer: str = ""
    hidden: tuple[str, ...] = ()  # further markup, which is no part of the answer
    recurs: bool = False  # a thought may come anywhere, as one of several messages
    is_inline: bool = False  # templates want an earlier thought within its turn's content

    @property
    def markup(self) -> list[str]:
        parts = (self.after, self.before_answer, self.after_answer, *self.hidden)
        return [*filter(None, parts), *[self.end] * self.recurs]

    @property
    def opening(self) -> str:
        return pattern_of(self.start) + self.start[len(self.start.rstrip()) :]
