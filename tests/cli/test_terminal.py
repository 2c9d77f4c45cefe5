"""`outrider chat` on a pseudo-terminal, read through a terminal emulator."""

import contextlib
import os
import sys
from pathlib import Path

import pexpect
import pyte
import pytest

from support.helpers import eventually

# The reply says how many turns the model was shown, and how many lines the last one had.
PROGRAM = """
import sys
from outrider.cli import main, session
from support.scripted import scripted

def reply(prompt):
    return f"**{prompt.count('line')} lines** <b>\\x1b[2J\\n\\n- one\\n- two"

def start(self, options, usual=session.Session.__init__):
    usual(self, options)
    self.script = scripted(self.engine, reply)
    self.script.__enter__()

session.Session.__init__ = start
main()
"""


class Terminal:
    def __init__(self, *arguments):
        environment = os.environ | {"TERM": "xterm", "PYTHONPATH": str(Path(__file__).parents[1])}
        command = ["-c", PROGRAM, *map(str, arguments)]
        self.child = pexpect.spawn(sys.executable, command, env=environment, dimensions=(99, 100))
        self.screen = pyte.Screen(100, 99)
        self.screen.write_process_input = self.child.send
        self._stream = pyte.ByteStream(self.screen)

    def text(self):
        with contextlib.suppress(pexpect.TIMEOUT):
            self._stream.feed(self.child.read_nonblocking(1 << 16, 0.02))
        return "\n".join(map(str.rstrip, self.screen.display)).rstrip()

    def answer(self, keys, expected):
        before = self.text().count(expected)
        self.child.send(keys)
        eventually(lambda: (text := self.text()).count(expected) > before and text.endswith("\n>"))


@pytest.fixture
def terminal(llama):
    opened = Terminal("chat", llama, "--num-threads=1")
    yield opened
    opened.child.close(force=True)


def test_a_conversation(terminal):
    terminal.answer("", "/help lists")
    assert terminal.text().startswith("Outrider ") and "Stage 0" in terminal.text()
    terminal.answer("\x1b[200~line\nline\nline\x1b[201~\r", "3 lines <b>")
    assert "**" not in terminal.text() and "• two" in terminal.text()
    assert terminal.text().startswith("Outrider ")  # the model has not cleared the screen
    terminal.answer("half\x03", "half")
    terminal.answer("/help\r", "Start over")
    terminal.answer("/hlep\r", "is no command")
    terminal.answer("/clear\r", "/clear")
    terminal.answer("a line\r", "1 lines")
    terminal.answer("\x1b[A\r", "3 lines")  # the same again, after the reply's own word
    terminal.child.sendeof()
    terminal.child.expect(pexpect.EOF)
    assert terminal.child.wait() == 0
