"""Prompts for models that come with no Jinja template."""

import re
from abc import ABC, abstractmethod
from itertools import groupby, pairwise

from outrider.engine.chat.formats import TOOL_FORMATS, deepseek_marker
from outrider.engine.chat.formats.base import Call
from outrider.engine.chat.history import calls_of
from outrider.engine.chat.values import Json, to_json
from outrider.engine.tokenizer import Tokenizer

USER, ASSISTANT = deepseek_marker("User"), deepseek_marker("Assistant")
START, END = (deepseek_marker(f"{each} of sentence") for each in ("begin", "end"))


class Encoding(ABC):
    """It takes what a template would, and raises ValueError where one would refuse."""

    source = ""  # stands for a template's text, where that is searched for markers and variables

    def __call__(self, messages: list[Json], variables: Json) -> str:
        roles = [each["role"] for each in messages]
        if "system" in roles[1:] or {*roles} - {"system", "user", "assistant", "tool"}:
            raise ValueError(
                "messages: only the first may have another role than user, assistant or tool"
            )
        system = messages[0]["content"] if roles[0] == "system" else ""
        text, ending = self.write(system, messages[roles[0] == "system" :], variables)
        return text.removesuffix(ending) if variables.get("continue_final_message") else text

    @abstractmethod
    def write(self, system: str, turns: list[Json], variables: Json) -> tuple[str, str]:
        """The prompt, and what ends a reply."""


class DeepseekV4(Encoding):
    source = "<think> </think> thinking reasoning_effort"
    calls = TOOL_FORMATS["deepseek_v4"][0]

    def write(self, system: str, turns: list[Json], variables: Json) -> tuple[str, str]:
        thinks = bool(variables.get("thinking", variables.get("enable_thinking")))
        tools = [each.get("function", each) for each in variables.get("tools") or ()]
        pieces = [
            self.preamble(system, tools, variables.get("reasoning_effort") if thinks else None)
        ]
        groups = [list(run) for _, run in groupby(turns, lambda each: each["role"] == "assistant")]
        kept_from = self.first_kept_thought(groups, bool(tools))
        for index, group in enumerate(groups):
            if group[0]["role"] != "assistant":
                pieces.append(self.inputs(group))
                continue
            for turn in group:
                thought = f"<think>{turn.get('reasoning_content', '')}" * (
                    thinks and index >= kept_from
                )
                calls = self.calls.write(calls_of(turn)) if turn.get("tool_calls") else ""
                opening = self.opening(
                    groups[index - 1][-1] if index and turn is group[0] else turn
                )
                pieces.append(f"{opening}{thought}</think>{turn['content']}{calls}{END}")
        if variables.get("add_generation_prompt"):
            pieces.append(
                self.opening(turns[-1] if turns else {}) + ("<think>" if thinks else "</think>")
            )
        return "".join(pieces), END

    def preamble(self, system: str, tools: list[Json], effort: str | None) -> str:
        """The instructions that it was trained with come from DeepSeek's own library. That is
        strict about names and schemas, so it gets a stand-in for the tools."""
        import deepseek_recipe as recipe

        stand_in = {"name": "stand_in", "description": "", "parameters": {"type": "object"}}
        request = {
            "model": "DeepSeek-V4-Pro",
            "messages": [
                {"role": "system", "content": "\0" * bool(system)},
                {"role": "user", "content": "?"},
            ][not system :],
            "reasoning_effort": {"high": "high", "xhigh": "max", "max": "max"}.get(
                effort or "", "low"
            ),
            **({"tools": [{"type": "function", "function": stand_in}]} if tools else {}),
        }
        converted = recipe.ChatCompletionRequest(request).convert(recipe.ConversionOptions())
        text = recipe.DeepseekV4Encoding().render_conversation(converted.conversation).prompt
        listing = "\n".join(map(to_json, tools))
        text = re.sub(r'\{"name": "stand_in".*', lambda _: listing, text.partition(USER)[0])
        return text.replace("\0", system, 1)

    def first_kept_thought(self, groups: list[list[Json]], has_tools: bool) -> int:
        has_calls = any(turn["role"] == "tool" for group in groups for turn in group)
        return 0 if has_tools or has_calls else len(groups) - 1

    def inputs(self, group: list[Json]) -> str:
        forms = {"user": "{}", "tool": "<tool_result>{}</tool_result>"}
        return USER + "\n\n".join(forms[each["role"]].format(each["content"]) for each in group)

    def opening(self, previous: Json) -> str:
        return ASSISTANT


class DeepseekV32(DeepseekV4):
    source = "<think> </think> thinking"
    calls = TOOL_FORMATS["deepseek_v32"][0]

    def preamble(self, system: str, tools: list[Json], effort: str | None) -> str:
        if not tools:
            return START + system
        example = self.calls.write(
            [Call("$FUNCTION_NAME", {"$TEXT": "as it is", "$OTHER": [1, 2]})]
        )
        listing = "\n".join(map(to_json, tools))
        return (
            f"{START}{system}\n\n## Tools\n\nTo call functions, write a block of this form, with "
            f'one invoke for each call:{example}\n\nA string has string="true" and no quotes or '
            'escapes. Any other value has string="false" and is JSON.\n\n'
            f"<functions>\n{listing}\n</functions>\n"
        )

    def first_kept_thought(self, groups: list[list[Json]], has_tools: bool) -> int:
        asks = (i for i, group in enumerate(groups) if any(x["role"] == "user" for x in group))
        return max(asks, default=0)

    def inputs(self, group: list[Json]) -> str:
        results = "".join(
            f"\n<result>{x['content']}</result>" for x in group if x["role"] == "tool"
        )
        asked = "".join(USER + each["content"] for each in group if each["role"] == "user")
        return f"\n\n<function_results>{results}\n</function_results>" * bool(results) + asked

    def opening(self, previous: Json) -> str:
        return "\n\n" if previous.get("role") == "tool" else ASSISTANT


class Mistral(Encoding):
    """`version` is that of its tokenizer. SentencePiece's has a space after each marker."""

    def __init__(self, version: int, is_tekken: bool) -> None:
        self._version, self._space = version, "" if is_tekken else " "
        variant = 0 if version >= 13 else 1 if version >= 11 else 2 if is_tekken else 3
        self._calls = TOOL_FORMATS["mistral"][variant]
        self.source = "[THINK]" if version >= 13 else ""

    def write(self, system: str, turns: list[Json], variables: Json) -> tuple[str, str]:
        version, space, pieces = self._version, self._space, ["<s>"]
        asks = [index for index, each in enumerate(turns) if each["role"] == "user"]
        if not asks or any(b == a + 1 for a, b in pairwise(asks)):
            raise ValueError("messages: the user and the assistant have to take turns")
        if system and version >= 7:
            pieces.append(f"[SYSTEM_PROMPT]{space}{system}[/SYSTEM_PROMPT]")
        for index, turn in enumerate(turns):
            if (
                (tools := variables.get("tools"))
                and version > 1
                and index == asks[0 if version >= 13 else -1]
            ):
                pieces.append(f"[AVAILABLE_TOOLS]{space}{to_json(tools)}[/AVAILABLE_TOOLS]")
            if system and version < 7 and index == asks[0 if version == 1 else -1]:
                turn = turn | {"content": f"{system}\n\n{turn['content']}"}
            pieces.append(self._turn(turn))
        return "".join(pieces), "</s>"

    def _turn(self, turn: Json) -> str:
        version, space, text = self._version, self._space, turn["content"]
        if version == 1 and (turn["role"] == "tool" or "tool_calls" in turn):
            raise ValueError("messages: this format has no tools")
        if turn["role"] == "user":
            return f" [INST] {text} [/INST]" if version == 1 else f"[INST]{space}{text}[/INST]"
        if turn["role"] == "assistant":
            calls = self._calls.write(calls_of(turn)) if "tool_calls" in turn else ""
            return f"{space * bool(text)}{text}{calls}</s>"
        if version < 7:
            text = to_json({"content": text, "call_id": turn["tool_call_id"]})
        elif version < 13:
            text = f"{turn['tool_call_id']}[TOOL_CONTENT]{space}{text}"
        return f"[TOOL_RESULTS]{space}{text}[/TOOL_RESULTS]"


def encoding_for(name: str | None, model_type: str, tokenizer: Tokenizer) -> Encoding | None:
    """`name` is what a GGUF file has in the place of a template, such as mistral-v7-tekken."""
    if own := {"deepseek_v4": DeepseekV4, "deepseek_v32": DeepseekV32}.get(name or model_type):
        return own()
    named = re.fullmatch(r"mistral-v(\d+)(-tekken)?", name or "")
    marks = {"[THINK]": 13, "[ARGS]": 11, "[SYSTEM_PROMPT]": 7, "[TOOL_CALLS]": 3}
    # A converter calls every later version v7, so the vocabulary has the last word.
    versions = [version for mark, version in marks.items() if mark in tokenizer.added_tokens]
    if named:
        return Mistral(
            max([int(named[1]), *versions]) if named[2] else int(named[1]), bool(named[2])
        )
    if name is None and versions:
        return Mistral(
            tokenizer.tekken_version or versions[0], "\u2581" not in tokenizer.library.get_vocab()
        )
    return None
