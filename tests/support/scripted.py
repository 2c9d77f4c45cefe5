"""A model that says what it is told to. It needs one stage, and so this process."""

from contextlib import contextmanager
from unittest import mock

from outrider.sampling.sampler import Slot


@contextmanager
def scripted(engine, script):
    """`script` is the reply, or makes it from the prompt's text. Yields the prompts."""
    tokenizer, prompts, start, edit = engine.tokenizer, [], Slot.__init__, Slot.edit

    def begin(slot, request, *rest):
        start(slot, request, *rest)
        prompts.append(tokenizer.decoder(False)(request.tokens[: request.prompt_length]))
        text = script(prompts[-1]) if callable(script) else script
        slot.script, slot.edits_logits = tokenizer.encode(text, False), True

    def steer(slot, row, position):
        wanted = slot.script[position - slot.request.prompt_length :][:1]
        row[wanted or [tokenizer.library.eos_token_id]] += 1000
        edit(slot, row, position)

    with mock.patch.object(Slot, "__init__", begin), mock.patch.object(Slot, "edit", steer):
        yield prompts
