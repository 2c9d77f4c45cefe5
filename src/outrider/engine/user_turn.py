"""How to have a model write its own prompts."""

from outrider.core.request import Request
from outrider.engine.tokenizer import Tokenizer
from outrider.loading.chat_template import choose_template
from outrider.sampling_params import SamplingParams

QUESTION = SamplingParams(temperature=1.0, top_p=0.98, max_tokens=64, min_tokens=4)
# Left to itself a model asks much the same few things. These openings spread it out; the empty
# one leaves it free.
OPENINGS = (
    *("", "", "What", "What is", "What are", "How", "How do I", "How does", "Why", "Which", "When"),
    *("Explain", "Describe", "Write", "Write a", "Create a", "Give me", "List", "Compare"),
    *("Can you", "I need", "I am", "My", "Tell me", "Should I", "Help me", "Suggest", "Implement"),
)
# Some chat templates give the date, and a seed's text must not depend on it.
FIXED_DATE = "{% macro strftime_now(format) %}January 01, 2025{% endmacro %}"


class UserTurn:
    """The tokens around a user's message. A chat model that is given only those before it writes
    the message itself."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        marker = "\N{OBJECT REPLACEMENT CHARACTER}"
        if templates := tokenizer.library.chat_template:
            template = FIXED_DATE + choose_template(templates, None, has_tools=False)
            messages = [{"role": "user", "content": marker}]
            text = tokenizer.encode_chat(messages, chat_template=template).text or ""
        else:  # a base model writes the start of a document instead
            roles = tokenizer.library.special_tokens_map
            text = (roles.get("bos_token") or roles.get("eos_token") or "\n") + marker
        self._before, _, after = text.partition(marker)
        self._after = tokenizer.encode(after, add_special_tokens=False)

    def opening(self, number: int) -> list[int]:
        text = self._before + OPENINGS[number % len(OPENINGS)]
        return self._tokenizer.encode(text, add_special_tokens=False)

    def as_prompt(self, question: Request, context: int) -> list[int]:
        """Closes the turn that the model has written, and leaves room for a response."""
        ended = question.finish_reason == "stop"
        room = context * 3 // 4 - len(self._after)
        return question.tokens[: min(question.length - ended, room)] + self._after
