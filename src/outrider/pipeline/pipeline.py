"""The stages as one thing that takes steps and gives back their results, in order."""

import os
import queue
import tempfile
from contextlib import ExitStack

from outrider.batch import Capacity
from outrider.distributed.link import Receiver, Sender, meeting_point
from outrider.errors import StageError
from outrider.pipeline.messages import Allocated, Connected, Loaded, StageSpec, Start, decode_result
from outrider.pipeline.process import StageProcess
from outrider.pipeline.stage import Stage
from outrider.progress import Advance
from outrider.sampling.grammar import Grammars
from outrider.spans import Step, StepResult


class Pipeline:
    """The first stage runs on the caller's thread. The others are processes in a ring of links
    that leads back here; with one stage there are none."""

    def __init__(self, specs: list[StageSpec]) -> None:
        self.first = Stage(specs[0])
        self._specs = specs
        self._owner = os.getpid()
        self._processes: list[StageProcess] = []
        self._links = ExitStack()
        self._results: queue.SimpleQueue[StepResult | None] = queue.SimpleQueue()
        self._failure: Exception | None = None

    def load(self, advance: Advance) -> None:
        for spec in self._specs[1:]:
            self._processes.append(StageProcess(spec, advance, self._fail))
        self.first.load(advance)

    def memory_reports(self) -> list[Loaded]:
        others = [process.expect(Loaded) for process in self._processes]
        return [self.first.memory_report(), *others]

    def start(self, capacity: Capacity, grammars: Grammars | None = None) -> None:
        self.first.allocate(capacity, grammars)
        if not self._processes:
            return
        with tempfile.TemporaryDirectory(prefix="outrider-") as folder:
            path = f"{folder}/store"
            for process in self._processes:
                samples = process is self._processes[-1]
                vocabulary = grammars.vocabulary if grammars and samples else None
                process.tell(Start(capacity, path, vocabulary))
            for process in self._processes:
                process.expect(Allocated)
            store, last = meeting_point(path), len(self._processes)
            self._onward = Sender(store, "from 0")
            self._links.callback(self._onward.close)
            self._links.callback(Receiver(store, f"from {last}", self._deliver).close)
            for process in self._processes:  # one end of a link may finish while the other reads
                process.expect(Connected)

    def submit(self, step: Step) -> None:
        self.check()
        if self.first.is_last:
            self._results.put(self.first.finish(step, {}))
        else:
            self._onward.send(self.first.forward(step, {}))

    def has_result(self) -> bool:
        return not self._results.empty()

    def result(self) -> StepResult:
        self.check()
        result = self._results.get()
        self.check()
        assert result is not None
        return result

    def check(self) -> None:
        """Raises if a stage has died. Any thread may ask."""
        if os.getpid() != self._owner:
            raise StageError("an engine's threads do not survive a fork; create it in the child")
        if self._failure:
            raise StageError(str(self._failure))

    def close(self) -> None:
        if os.getpid() != self._owner:  # a fork's exit must not take its parent's stages along
            return
        for process in self._processes:
            process.close()
        self._links.close()

    def _deliver(self, message: bytearray) -> None:
        self._results.put(decode_result(message))

    def _fail(self, error: Exception) -> None:
        self._failure = self._failure or error
        self._results.put(None)
