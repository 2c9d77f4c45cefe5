"""GGUF files, with the gguf package as the oracle for what they hold."""

import json
import shutil

import gguf
import numpy as np
import pytest
import torch

from outrider import SamplingParams
from outrider.engine.chat.dialect import Dialect
from outrider.engine.tokenizer import Tokenizer
from outrider.loading.config import read_generation_config
from outrider.loading.gguf.header import read_header
from outrider.loading.gguf.splitting import SPLITTINGS
from outrider.loading.gguf.vocabulary import Vocabulary
from outrider.loading.index import Index
from outrider.loading.origin import Origin
from outrider.loading.repository import Repository
from outrider.loading.tensors import TensorReader
from outrider.ops.pages import Arena
from outrider.quant.stored import dense, layout_of
from support import tiny_deepseek, tiny_gguf, tiny_models
from support.helpers import complete, cpu_llm, draft_model, plan
from support.oracle import GREEDY, PROMPT, scores

KEPT_AS_STORED = [
    *("Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "MXFP4"),
    *("IQ4_NL", "IQ4_XS", "IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S", "IQ1_M"),
]
Q4_K_M = {"attn_v": "Q6_K", "ffn_down": "Q6_K", "output": "Q6_K"}
UNROUNDED = {"backend": "reference", "dtype": "float32"}
EVERY_TYPE = {
    "token_embd": "Q5_K",
    "output": "Q6_K",
    "attn_q": "Q4_K",
    "attn_k": "Q8_0",
    "attn_v": "Q6_K",
    "attn_output": "MXFP4",
    "ffn_gate": "Q4_1",
    "ffn_up": "Q5_0",
}


def types(by_module, others):
    return lambda name: by_module.get(name.split(".")[-2], others)


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """K-quants need rows of 256."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 2}
    folder = tiny_models.make("llama", tmp_path_factory.mktemp("wide"), **sizes)
    return tiny_models.add_tokenizer(folder)


@pytest.fixture(scope="module")
def q4_k_m(wide, tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "tiny-Q4_K_M.gguf"
    return tiny_gguf.convert(wide, path, types(Q4_K_M, "Q4_K"))


@pytest.mark.parametrize("kind", [*KEPT_AS_STORED, "TQ2_0", "F16", "BF16"])
def test_a_matrix_and_its_shards_have_the_packages_values(tmp_path, kind):
    weight = np.random.default_rng(0).standard_normal((24, 768), np.float32)
    data, path = tiny_gguf.quantize(weight, kind), tmp_path / "one.gguf"
    out = gguf.GGUFWriter(path, "llama")
    out.add_tensor("m.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    origin = Origin(str(tiny_gguf.finish(out)))
    header = read_header(origin, path.name)
    reader = TensorReader(Index(origin, header.tensors, {path.name: header.mark}))
    expected = torch.from_numpy(gguf.dequantize(data, gguf.GGMLQuantizationType[kind]))
    for rows, columns in ((slice(0, 24), slice(0, 768)), (slice(5, 12), slice(224, 530))):
        found = reader.read_matrix("m.weight", (24, 768), range(24)[rows], range(768)[columns])
        assert bool(layout_of(found)) == (kind in KEPT_AS_STORED)
        assert torch.equal(dense(found).float(), expected[rows, columns])


@pytest.mark.parametrize("kind", KEPT_AS_STORED)
def test_a_model_keeps_its_files_values_and_size(wide, tmp_path, kind, monkeypatch):
    path = tiny_gguf.convert(wide, tmp_path / "m.gguf", lambda name: kind)
    exact = scores(tiny_gguf.dequantized(path, tmp_path / "exact.gguf"))
    torch.testing.assert_close(scores(path, **UNROUNDED), exact, atol=1e-4, rtol=0)
    taken, take = [], Arena.take
    monkeypatch.setattr(Arena, "take", lambda *call: taken.append(take(*call)) or taken[-1])
    assert (scores(path) - exact).abs().mean() < 0.05  # activations are rounded
    [stage], norms = json.loads(plan(path, "--json"))["stages"], 5 * 256 * 4
    stored = [each for each in gguf.GGUFReader(path).tensors if each.name != "rope_freqs.weight"]
    assert stage["weight_bytes"] == sum(each.n_bytes for each in stored)
    assert stage["weight_bytes"] == sum(each.numel() for each in taken) + norms


@pytest.mark.parametrize("kind", ["Q2_K", "Q4_K", "Q6_K", "IQ4_XS", "IQ2_XS", "IQ1_M"])
def test_tensor_ranks_may_cut_through_a_block(wide, tmp_path, kind):
    """Each of two has half of the 256 inputs of attention's output, and of the MLP's."""
    path = tiny_gguf.convert(wide, tmp_path / "m.gguf", lambda name: kind)
    exact = scores(tiny_gguf.dequantized(path, tmp_path / "exact.gguf"))
    split = scores(path, tensor_parallel_size=2, **UNROUNDED)
    torch.testing.assert_close(split, exact, atol=1e-4, rtol=0)
    assert (scores(path, tensor_parallel_size=2) - exact).abs().mean() < 0.05


@pytest.mark.parametrize("family", tiny_gguf.ARCHITECTURES)
def test_each_family_runs_as_from_its_folder(tmp_path, family):
    special = {"glm_moe_dsa": {"index_topk_pattern": "FS"}, "qwen3_moe": {"mlp_only_layers": []}}
    special["smollm3"] = {"num_hidden_layers": 4, "no_rope_layer_interval": 4}  # no key says so
    changes = special.get(family, {})
    folder = tiny_models.make(family, tmp_path / "folder", **{"num_hidden_layers": 2} | changes)
    path = tiny_gguf.convert(folder, tmp_path / "m.gguf", split_latent=family != "deepseek_v2")
    torch.testing.assert_close(scores(path), scores(folder), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {"max_model_len": 2048}),  # takes the long factors
        ({"rope_parameters": {"rope_theta": 25e4}, "sliding_window": None}, {}),  # as Phi-4
    ],
)
def test_other_kinds_of_phi(tmp_path, changes, options):
    folder = tiny_models.make("phi3", tmp_path / "folder", num_hidden_layers=2, **changes)
    found, expected = (
        scores(each, **options) for each in (tiny_gguf.convert(folder, tmp_path / "m.gguf"), folder)
    )
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("family", "experts"), [("llama", 0), ("llama", 1), ("granite", 0)])
def test_a_dense_file_may_count_experts_and_list_its_heads(tmp_path, family, experts):
    def edit(out):
        out.add_expert_count(experts)
        out.add_expert_used_count(experts)
        out.add_head_count_kv([2, 2])

    folder = tiny_models.make(family, tmp_path / "folder", num_hidden_layers=2)
    path = tiny_gguf.convert(folder, tmp_path / "m.gguf", edit=edit)
    torch.testing.assert_close(scores(path), scores(folder), atol=1e-4, rtol=0)


@pytest.fixture(scope="module")
def mixtral(tmp_path_factory):
    return tiny_models.make("mixtral", tmp_path_factory.mktemp("mixtral"), num_hidden_layers=1)


def test_an_early_mixtral_has_a_tensor_for_each_expert(mixtral, tmp_path):
    def unstack(out):
        for key in [key for key in out.tensors[0] if "_exps" in key]:
            for number, matrix in enumerate(out.tensors[0].pop(key).tensor):
                out.add_tensor(key.replace("_exps", f".{number}"), matrix)

    path = tiny_gguf.convert(mixtral, tmp_path / "m.gguf", edit=unstack)
    torch.testing.assert_close(scores(path), scores(mixtral), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("count", "message"), [(7, r"unused: .*experts\.7"), (9, r"missing .*\.8")]
)
def test_a_stack_of_another_count_is_named(mixtral, tmp_path, count, message):
    def recount(out):
        out.add_expert_count(count)
        del out.tensors[0]["blk.0.ffn_gate_inp.weight"]
        out.add_tensor("blk.0.ffn_gate_inp.weight", np.ones((count, 64), np.float32))

    with pytest.raises(ValueError, match=message):
        scores(tiny_gguf.convert(mixtral, tmp_path / "m.gguf", edit=recount))


@pytest.mark.parametrize(
    "changes", [{}, {"ffn_gate": "IQ2_S", "ffn_up": "Q3_K", "attn_k": "IQ3_XXS"}]
)
def test_fused_matrices_may_differ_in_type(wide, tmp_path, changes):
    path = tiny_gguf.convert(wide, tmp_path / "m.gguf", types(EVERY_TYPE | changes, "Q4_0"))
    exact = scores(tiny_gguf.dequantized(path, tmp_path / "exact.gguf"))
    torch.testing.assert_close(scores(path, **UNROUNDED), exact, atol=1e-4, rtol=0)
    assert (scores(path) - exact).abs().mean() < 0.05  # activations are rounded


def test_experts_whose_gate_and_up_differ_in_type(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1}
    folder = tiny_models.make("mixtral", tmp_path / "folder", **sizes)
    kinds = types({"ffn_gate_exps": "IQ2_XXS", "ffn_up_exps": "IQ3_S"}, "Q5_K")
    path = tiny_gguf.convert(folder, tmp_path / "m.gguf", kinds)
    exact = scores(tiny_gguf.dequantized(path, tmp_path / "exact.gguf"))
    torch.testing.assert_close(scores(path, **UNROUNDED), exact, atol=1e-4, rtol=0)
    for ranks in (1, 2):  # a near tie may change an expert
        assert (scores(path, tensor_parallel_size=ranks) - exact).abs().median() < 0.05


def test_quantised_experts_and_latents(tmp_path):
    folder = tiny_models.make("deepseek_v3", tmp_path / "folder", num_hidden_layers=2)
    kinds = types({"attn_k_b": "Q5_0", "ffn_down_exps": "Q4_1", "ffn_up_exps": "MXFP4"}, "Q8_0")
    path = tiny_gguf.convert(folder, tmp_path / "m.gguf", kinds)
    exact = scores(tiny_gguf.dequantized(path, tmp_path / "exact.gguf"))
    assert (scores(path) - exact).abs().median() < 0.05  # a near tie may change an expert


def test_other_types_are_requantised_with_a_notice(wide, tmp_path, caplog):
    kinds = types({"ffn_up": "TQ2_0", "ffn_gate": "TQ2_0", "attn_v": "TQ1_0"}, "Q8_0")
    path = tiny_gguf.convert(wide, tmp_path / "m.gguf", kinds)
    exact = scores(tiny_gguf.dequantized(path, tmp_path / "exact.gguf"))
    assert (scores(path) - exact).abs().mean() < 0.1 * exact.std()
    assert "2 tensors of TQ1_0 become 4-bit, 4 tensors of TQ2_0 become 4-bit" in caplog.text


def test_split_files_in_a_pipeline_with_a_drafter(wide, q4_k_m, tmp_path):
    tiny_gguf.convert(wide, tmp_path / "m-Q4_K_M.gguf", types(Q4_K_M, "Q4_K"), split_max_tensors=8)
    with cpu_llm(q4_k_m) as llm:
        expected = complete(llm, PROMPT, GREEDY)
    options = {"pipeline_parallel_size": 2, "speculative_config": draft_model(q4_k_m)}
    with cpu_llm(f"{tmp_path}:q4_k_m", **options) as llm:
        assert complete(llm, PROMPT, GREEDY) == expected
        assert llm.stats().accepted_tokens > 5
    (tmp_path / "m-Q4_K_M-00002-of-00003.gguf").unlink()
    with pytest.raises(ValueError, match="lacks the part m-Q4_K_M-00002-of-00003"):
        Repository(str(tmp_path / "m-Q4_K_M-00003-of-00003.gguf"))


def test_a_draft_layer_in_the_file(tmp_path):
    folder = tiny_models.make("glm_moe_dsa", tmp_path / "folder")
    tiny_deepseek.add_mtp(folder, "glm_moe_dsa")
    mtp, seen = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}, []
    for model in (folder, tiny_gguf.convert(folder, tmp_path / "m.gguf")):
        with cpu_llm(model, skip_tokenizer_init=True, speculative_config=mtp) as llm:
            output = complete(llm, PROMPT, SamplingParams(temperature=5, seed=0, max_tokens=24))
            seen.append((output.token_ids, llm.stats().accepted_tokens))
    assert seen[0] == seen[1] and seen[0][1] > 0


def test_its_own_tokenizer_template_and_settings(wide, tmp_path):
    path = tiny_gguf.convert(wide, tmp_path / "m.gguf", edit=lambda out: out.add_sampling_temp(0.6))
    ours, theirs = (Tokenizer(Repository(str(each))) for each in (path, wide))
    text = "the  cat's </s> sat\n\non 123 mats é 🦙"
    chat = [{"role": "user", "content": text}]
    assert ours.encode(text) == theirs.encode(text)
    assert Dialect(ours).encode(chat) == Dialect(theirs).encode(chat)
    assert ours.decoder(False)(ours.encode(text)) == f"<s>{text}"
    settings = read_generation_config(Repository(str(path)), {})
    assert (settings.temperature, settings.eos_ids) == (0.6, {tiny_models.VOCAB - 1})


def test_sentencepiece_joins_the_best_scoring_pair_first():
    pieces = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3, "▁ab": -4}
    tokens = ["<unk>", "<s>", "</s>", "<0xC3>", "<0xA9>", *pieces]
    kinds, all_scores = [2, 3, 3, 6, 6] + [1] * len(pieces), [0] * 5 + list(pieces.values())
    tokenizer = Vocabulary("llama", "", tokens, kinds, all_scores, bos_token_id=1).tokenizer()
    encoded = tokenizer.encode("abc abé</s>c")
    assert encoded.tokens == ["<s>", "▁a", "bc", "▁ab", "<0xC3>", "<0xA9>", "</s>", "▁", "c"]
    assert tokenizer.decode(encoded.ids[:6]) == "abc abé"


@pytest.mark.parametrize(
    ("architecture", "name", "strips"),
    [("phi3", "Tuned", True), ("llama", "Phi-3-mini", True), ("llama", "Tuned", False)],
)
def test_phi3_drops_the_space_after_a_marker(tmp_path, architecture, name, strips):
    out = gguf.GGUFWriter(tmp_path / "m.gguf", architecture)
    out.add_name(name)
    out.add_tokenizer_model("llama")
    out.add_token_list(["<unk>", "<s>", "</s>", "▁", "a", "\n", "<|endoftext|>", "<|end|>"])
    out.add_token_types([2, 3, 4, 1, 1, 1, 3, 3])
    out.add_eos_token_id(6)
    repository = Repository(str(tiny_gguf.finish(out)))
    encode, kept = Tokenizer(repository).encode, [] if strips else [5]
    assert encode("<|end|>\na") == [1, 7, 3, *kept, 4]
    assert encode("<|endoftext|>\na") == [1, 6, 3, 5, 4]
    assert read_generation_config(repository, {}).eos_ids == {6, 7}


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("smollm", ["He", "'s", " inCase", " ", "1", "2", "3", "4", " x中文"]),
        ("llama-bpe", ["He", "'s", " inCase", " ", "123", "4", " x中文"]),
        ("qwen2", ["क", "ित", "ाब"]),
        ("qwen35", ["किताब"]),
        ("tekken", ["He", "'s", " in", "Case", " ", "1", "2", "3", "4", " x中文"]),
        ("kimi-k2", ["He's", " in", "Case", " ", "123", "4", " x", "中文"]),
        ("deepseek-v3", ["He", "'s", " inCase", " ", "123", "4", " x", "中文"]),
    ],
)
def test_words(name, words):
    text, tokenizer = "".join(words), Vocabulary("gpt2", name).tokenizer()
    assert [text[a:b] for _, (a, b) in tokenizer.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize("kinds", [[1, 1, 1], [1, 1, 3], [1, 1, 4], []])
def test_the_end_of_a_turn_ends_it_whatever_its_type(kinds):
    vocabulary = Vocabulary("gpt2", "smollm", ["a", "b", "<|im_end|>"], kinds, eos_token_id=1)
    tokenizer = vocabulary.tokenizer()
    assert vocabulary.end_ids == [1, 2]
    assert tokenizer.encode("a<|im_end|>").ids == [0, 2] and tokenizer.decode([0, 2]) == "a"


def test_every_splitting_compiles():
    assert all(Vocabulary("gpt2", name).tokenizer() for name in SPLITTINGS)


@pytest.mark.parametrize("kept", [2, 30, 3000, -1000])
def test_a_truncated_file_is_named(q4_k_m, tmp_path, kept):
    (tmp_path / "cut.gguf").write_bytes(q4_k_m.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"cut\.gguf is (damaged or incomplete|not a GGUF file)"):
        cpu_llm(tmp_path / "cut.gguf")


def odd_tensor(kind, size):
    data = np.zeros((2, size), np.uint8)
    return lambda out: out.add_tensor("blk.0.odd.weight", data, raw_dtype=kind)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda out: out.add_string("general.architecture", "gemma"), "architecture gemma"),
        (lambda out: out.add_head_count_kv([2, 2, 2, 2, 2, 1]), r"llama\.attention\.head_count_kv"),
        (lambda out: out.add_string("llama.block_count", "six"), r"llama\.block_count"),
        (lambda out: out.add_tokenizer_pre("runes"), "'runes' is not supported; set tokenizer"),
        (lambda out: out.add_rope_freq_base(0.0), "rope_theta"),
        (lambda out: out.add_rope_dimension_count(12), "16 factors for 6 frequencies"),
        (odd_tensor(gguf.GGMLQuantizationType.Q8_K, 292), "odd.weight has the type Q8_K"),
        (odd_tensor(gguf.GGMLQuantizationType.Q8_0, 34), "unused: blk.0.odd.weight"),
    ],
)
def test_what_cannot_run_is_named(llama, tmp_path, edit, message):
    with pytest.raises(ValueError, match=message):
        cpu_llm(tiny_gguf.convert(llama, tmp_path / "m.gguf", edit=edit))


def test_tags(q4_k_m, tmp_path):
    not_models = ("mmproj-Q4_K", "._a-Q4_K")
    for name in ("a-Q4_K_M", "a-UD-Q4_K_M", "a-Q4_K", "a.Q8_0", "b.Q8_0", *not_models):
        shutil.copy(q4_k_m, tmp_path / f"{name}.gguf")
    for tag, name in {"Q4_K_M": "a-Q4_K_M", "q4_k": "a-Q4_K", "b.Q8_0.gguf": "b.Q8_0"}.items():
        assert list(Repository(f"{tmp_path}:{tag}").gguf.index({}).marks) == [f"{name}.gguf"]
    for suffix, message in {
        ":Q8_0": "several.*a.Q8_0, b",
        ":Q2_K": "no GGUF",
        "": "several",
    }.items():
        with pytest.raises(ValueError, match=message):
            Repository(f"{tmp_path}{suffix}")
    with pytest.raises(ValueError, match="takes no tag"):
        Repository(f"{q4_k_m}:Q8_0")
