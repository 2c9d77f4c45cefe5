"""Writes files.tar.xz: tiny checkpoints, the GGUF files that llama.cpp's own converter makes of
them, and the logprobs that llama.cpp then gives.

    PYTHONPATH=tests python tests/loading/llama_cpp_files/write.py LLAMA_CPP_SOURCE [NAME ...]

With names, only those are made again. It needs benchmarks/requirements.txt, and the llama.cpp in
that release of llama-cpp-python. The output was made with 0.3.38.
"""

import json
import multiprocessing
import runpy
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig

from support import tiny_models, tiny_published
from support.tiny_published import VOCAB

ARCHIVE = Path(__file__).with_name("files.tar.xz")
FUSED = ("llama", "gemma4_text", "mimo_v2_flash", "qwen3_5_text", "nemotron_h", "kimi_k3")


def convert(source, folder, path, *flags):
    """The file gets no vocabulary."""
    sys.path[:0] = [source, f"{source}/gguf-py"]
    import conversion

    def set_vocab(self):
        self.gguf_writer.add_tokenizer_model("none")
        self.gguf_writer.add_vocab_size(VOCAB)

    config = json.loads((folder / "config.json").read_text())
    model = conversion.get_model_class(config["architectures"][0])
    for each in (*model.__mro__[:-1], conversion.get_model_class("LlamaForCausalLM")):
        each.set_vocab = set_vocab
    (folder / "tokenizer.json").write_text(
        json.dumps({"model": {"vocab": [0] * VOCAB}, "added_tokens": []})
    )
    sys.argv = ["convert", str(folder), "--outfile", str(path), "--outtype", "f32", *flags]
    # It then reads config.json itself, whose names of layer types transformers would change.
    AutoConfig.from_pretrained = None
    try:
        runpy.run_path(f"{source}/convert_hf_to_gguf.py", run_name="__main__")
    finally:
        (folder / "tokenizer.json").unlink()


def widen(source, path):
    """To float32, since llama.cpp rounds the inputs of a quantised matrix."""
    sys.path[:0] = [f"{source}/gguf-py"]
    import gguf

    reader = gguf.GGUFReader(path)
    writer = gguf.GGUFWriter(None, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for each in reader.tensors:
        is_integer = each.tensor_type == gguf.GGMLQuantizationType.I32
        values = each.data if is_integer else gguf.dequantize(each.data, each.tensor_type)
        writer.add_tensor(each.name, np.array(values))
    writer.write_header_to_file(path)
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def score(path, output, is_flash):
    import llama_cpp

    tokens = [each % VOCAB for each in tiny_models.prompt(60)]
    tokens[20] = 5  # which ends n-grams
    # The low-level API, since the high-level one needs a vocabulary.
    settings = llama_cpp.llama_context_default_params()
    settings.n_ctx, settings.flash_attn_type = 256, int(is_flash)
    settings.type_k = settings.type_v = llama_cpp.GGML_TYPE_F32
    settings.n_threads = settings.n_threads_batch = 1
    model = llama_cpp.llama_model_load_from_file(
        bytes(path), llama_cpp.llama_model_default_params()
    )
    context, rows = llama_cpp.llama_init_from_model(model, settings), []
    for token in tokens[:-1]:
        batch = llama_cpp.llama_batch_get_one(_held := (llama_cpp.llama_token * 1)(token), 1)
        assert llama_cpp.llama_decode(context, batch) == 0
        rows.append(llama_cpp.llama_get_logits_ith(context, -1)[:VOCAB])
    logprobs = torch.tensor(rows).log_softmax(-1)[range(len(rows)), tokens[1:]]
    np.savez(output, tokens=tokens, logprobs=logprobs.numpy())


def apart(function, *arguments):
    """In a process of its own: the converter has its own gguf package, and llama.cpp may abort."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start(), process.join()
    assert process.exitcode == 0


def write(source, name, root):
    shutil.rmtree(root, ignore_errors=True)
    folder = tiny_published.make(name, root / "source")
    variants = {"whole/tiny-F32.gguf": []}
    if name == "qwen3_5_text":
        variants |= {"apart/tiny-F32.gguf": ["--no-mtp"], "apart/mtp-tiny-F32.gguf": ["--mtp"]}
    if name in FUSED:
        variants["fused/tiny-F32.gguf"] = ["--fuse-qkv"]
    for file, flags in variants.items():
        (root / file).parent.mkdir(exist_ok=True)
        apart(convert, source, folder, root / file, *flags)
    if name == "deepseek_v4":
        apart(widen, source, root / "whole/tiny-F32.gguf")
        tiny_published.widen_v4(folder)
    if name != "gemma4_assistant":
        is_flash = name == "minimax_m3_vl"  # without which llama.cpp attends to every block
        apart(score, root / "whole/tiny-F32.gguf", root / "llama_cpp.npz", is_flash)


def main(source, *names):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        if names:
            with tarfile.open(ARCHIVE) as archive:
                archive.extractall(temporary, filter="data")
        for name in names or tiny_published.SETTINGS:
            try:
                write(source, name, Path(temporary, name))
            except Exception as error:
                print(f"FAILED: {name}: {error!r}")
        with tarfile.open(ARCHIVE, "w:xz", preset=9) as archive:
            for folder in sorted(Path(temporary).iterdir()):
                archive.add(folder, folder.name)


if __name__ == "__main__":
    main(*sys.argv[1:])
