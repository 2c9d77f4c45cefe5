"""Our own parsers, each as a function of any bytes that fails if it meets a fault."""

import json
from contextlib import suppress

import numpy as np
import safetensors.numpy
from gguf import GGUFWriter

from outrider.engine.chat.formats import THINKING, TOOL_FORMATS
from outrider.engine.chat.formats.base import Call
from outrider.engine.chat.parser import Expectation, ReplyParser, as_message
from outrider.kv_transfer import entries
from outrider.loading import packed
from outrider.loading.gguf.header import read_header
from outrider.loading.listing import list_file
from outrider.loading.origin import MANIFEST, Origin
from outrider.loading.repository import Repository
from support.tiny_gguf import finish

KEY, PAYLOAD = "ab" * 32, b"rows of a cache"
FORMS = [form for variants in TOOL_FORMATS.values() for form in variants]
THOUGHTS = [None, *THINKING.values()]
ARGUMENTS = {"city": 'A "b" <c>', "days": [1, {"on": True}], "note": None}
TOOLS = {"weather": {"properties": {"city": {"type": "string"}, "days": {"type": "array"}}}}


def check_places(tensors, size):
    for each in tensors.values():
        assert 0 <= each.offset <= size and all(length >= 0 for length in each.shape)


def gguf(data, folder):
    (folder / "m.gguf").write_bytes(data)
    with suppress(ValueError):
        check_places(read_header(Origin(str(folder)), "m.gguf").tensors, len(data))


def gguf_seeds(folder):
    out = GGUFWriter(folder / "seed.gguf", "llama")
    out.add_array("tokens", ["a", "b"])
    out.add_array("scores", [0.5, 1.5])
    out.add_custom_alignment(32)
    out.add_tensor("weight", np.ones((2, 4), np.float32))
    finish(out)
    return [(folder / "seed.gguf").read_bytes()]


def tensors(data, folder):
    """The header's length is put right in most, or the fuzzer would get no further."""
    whole = len(data).to_bytes(8, "little") + data + bytes(40) if data[:1] == b"{" else data
    (folder / "m.safetensors").write_bytes(whole)
    with suppress(ValueError):
        check_places(list_file(Origin(str(folder)), "m.safetensors")[0], len(whole))


def tensors_seeds(folder):
    saved = safetensors.numpy.save({"a": np.ones((2, 4), "f4"), "b": np.ones(4, "f2")}, {"c": "d"})
    return [saved, saved[8:-40]]


def manifest(data, folder):
    """Likewise with its checksum."""
    sealed = b'{"format":1,"checksum":%d,"model":%s}' % (packed.checksum_of(data), data)
    (folder / "config.json").write_text("{}")
    (folder / MANIFEST).write_bytes(sealed if data.startswith(b'{"config') else data)
    with suppress(ValueError):
        packed.read_manifest(repository := Repository(str(folder))).index(repository.origin)


def manifest_seeds(folder):
    tensor = packed.PackedTensor("f", 0, 64, 1, (2, 32), "uint8", True, (8, 32, False, False, ""))
    files = {"f": packed.PackedFile(64, 1)}
    sealed = packed.Manifest({}, 1, {}, "float32", "int8", files, {"w": tensor}).encode()
    return [sealed, json.dumps(json.loads(sealed)["model"]).encode()]


def entry(data, folder):
    assert entries.unseal(KEY, data) in (None, PAYLOAD)


def entry_seeds(folder):
    return [entries.seal(KEY, [PAYLOAD])]


def reply(data, folder):
    """The first three bytes choose the format, the thought's markers and the pieces' size."""
    form, thought, size = data[:3].ljust(3)
    form, thought = FORMS[form % len(FORMS)], THOUGHTS[thought % len(THOUGHTS)]
    text, messages = data[3:].decode(errors="replace"), []
    for step in (len(text) + 1, size % 7 + 1):
        parser, parts = ReplyParser(Expectation(thought, "may begin", form, TOOLS)), []
        for start in range(0, len(text), step):
            parts += parser.feed(text[start : start + step])
        message = as_message(parts + parser.feed("", "stop"))
        calls = [each["function"] for each in message.pop("tool_calls", ())]
        messages.append((message, calls))
    assert messages[0] == messages[1]


def reply_seeds(folder):
    for number, form in enumerate(FORMS):
        thought = THOUGHTS[number % len(THOUGHTS)]
        opening = f"{thought.start}Hm.{thought.end}{thought.after}" if thought else "Now:\n"
        calls = form.write([Call("weather", ARGUMENTS, "abcdefghi")] * 2)
        yield bytes([number] * 3) + (opening + calls).encode()


PARSERS = {
    "gguf": (gguf, gguf_seeds),
    "safetensors": (tensors, tensors_seeds),
    "manifest": (manifest, manifest_seeds),
    "entry": (entry, entry_seeds),
    "reply": (reply, reply_seeds),
}
