"""A packed model says what its source does, to the bit."""

import json
import shutil

import pytest

from outrider import SamplingParams
from support import tiny_deepseek, tiny_gguf, tiny_models, tiny_quantized
from support.helpers import as_prompts, complete, cpu_llm, draft_model, edit_json
from support.packing import bits_of, open_model, pack, said_by

WIDE = {
    "mlp_only_layers": [],
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "head_dim": 64,
    "num_hidden_layers": 2,
}


@pytest.mark.parametrize("family", tiny_models.EVERY_FAMILY)
def test_every_family(family, tmp_path):
    source = tiny_models.make(family, tmp_path / "source")
    expected = said_by(source, quantization="int4")
    packed = pack(source, tmp_path / "packed", "--quantization", "int4")
    shutil.rmtree(source)
    assert said_by(packed) == expected


@pytest.fixture(scope="module")
def mixed_gguf(tmp_path_factory):
    """Gate and up differ, and tensor ranks cut through the down matrices' only block."""
    kinds = {"gate_exps": "Q2_K", "up_exps": "IQ4_XS", "down_exps": "Q5_K", "attn_v": "Q6_K"}
    folder = tmp_path_factory.mktemp("mixed")
    source = tiny_models.make("qwen3_moe", folder / "source", **WIDE)

    def kind_of(name):
        return next((kind for part, kind in kinds.items() if part in name), "Q4_K")

    tiny_gguf.convert(tiny_models.add_tokenizer(source), path := folder / "model.gguf", kind_of)
    return path, pack(path, folder / "packed")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"pipeline_parallel_size": 2},
        {"tensor_parallel_size": 2},
        {"backend": "reference"},
        {"quantization": "int4"},
    ],
    ids=str,
)
def test_one_pack_serves_any_split(mixed_gguf, options):
    source, packed = mixed_gguf
    assert said_by(packed, **options) == said_by(source, **options)


def test_a_gguf_file_brings_its_tokenizer_and_template(mixed_gguf):
    replies, params = [], SamplingParams(seed=0, max_tokens=5)
    for model in mixed_gguf:
        with cpu_llm(model) as llm:
            [reply] = llm.chat([{"role": "user", "content": "Où est-il?"}], params)
            replies.append((reply.prompt_token_ids, reply.outputs[0].text))
    assert replies[0] == replies[1]


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("writer", "settings"),
    [(tiny_quantized.awq, {}), (tiny_quantized.gptq, {"bits": 4, "desc_act": True})],
)
def test_quantised_safetensors(tmp_path, writer, settings, ranks):
    source = tiny_models.make("llama", tmp_path / "source", num_hidden_layers=2)
    config = {"bits": 4, "version": "gemm"} if writer is tiny_quantized.awq else {}
    tiny_quantized.store(source, tmp_path, writer, settings)
    stored = json.loads((source / "config.json").read_text())["quantization_config"]
    edit_json(source / "config.json", quantization_config=stored | config)
    packed, split = pack(source, tmp_path / "packed"), {"tensor_parallel_size": ranks}
    assert said_by(packed, **split) == said_by(source, **split)


@pytest.mark.parametrize("family", ["deepseek_v3", "deepseek_v4"])
def test_a_checkpoints_own_drafter_is_packed(tmp_path, family):
    source = tiny_models.make(family, tmp_path / "source")
    if family == "deepseek_v4":
        tiny_deepseek.as_released(source)
    tiny_deepseek.add_mtp(source, family)
    (exact := tmp_path / "exact").mkdir()
    tiny_deepseek.store_in_few_bits(source, exact, 128)
    mtp = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    found = []
    for model in (source, pack(source, tmp_path / "packed")):
        with open_model(model, speculative_config=mtp) as llm:
            # At this temperature the noise decides, and the drafter has the same noise.
            complete(llm, [1, 2, 3], SamplingParams(temperature=20, seed=0, max_tokens=8))
            found.append((bits_of(llm), llm.stats().draft_tokens, llm.stats().accepted_tokens))
    assert found[0] == found[1] and found[0][1] > 0 and found[0][2] > 0


def test_a_packed_model_drafts(llama, small_llama, tmp_path):
    drafter = draft_model(pack(small_llama, tmp_path / "packed"))
    with cpu_llm(llama, speculative_config=drafter) as llm:
        assert bits_of(llm) == said_by(llama) and llm.stats().accepted_tokens


def test_a_packed_models_prompts_are_stored(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    packed, store = pack(llama, tmp_path / "packed"), {"kv_connector": "disk", "kv_role": "kv_both"}
    prompt, params = as_prompts(tiny_models.prompt(40)), SamplingParams(seed=0, max_tokens=3)
    results = []
    for _ in range(2):
        with cpu_llm(packed, kv_transfer_config=store, block_size=16) as llm:
            results += llm.generate(prompt, params)
    assert [each.num_cached_tokens for each in results] == [0, 32]
    assert results[0].outputs == results[1].outputs


def test_named_chat_templates_are_kept(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates/tool_use.jinja").write_text("tools")
    with cpu_llm(pack(source, tmp_path / "packed")) as llm:
        assert llm.get_tokenizer().chat_template["tool_use"] == "tools"


def test_options_still_apply_to_a_packed_model(llama, tmp_path):
    packed = pack(llama, tmp_path / "packed")
    stretched = {"rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e6}}
    for options in ({"quantization": "int8"}, {"dtype": "bfloat16"}, {"hf_overrides": stretched}):
        assert said_by(packed, **options) == said_by(llama, **options) != said_by(packed)
    edit_json(packed / "config.json", **stretched)
    assert said_by(packed) == said_by(llama, hf_overrides=stretched)


def test_overrides_become_part_of_the_model_and_can_be_edited(llama, tmp_path):
    source = shutil.copytree(llama, tmp_path / "source")
    edit_json(source / "config.json", eos_token_id=5)
    overrides = {"eos_token_id": 77, "max_position_embeddings": 100}
    packed = pack(source, tmp_path / "packed", "--hf-overrides", json.dumps(overrides))
    for context in (100, 200):
        with cpu_llm(packed) as llm:
            assert (llm._engine.generation.eos_ids, llm._engine.capacity.context) == ({77}, context)
        edit_json(packed / "config.json", max_position_embeddings=200)


def test_random_weights_keep_the_packed_quantization(llama, tmp_path):
    packed = pack(llama, tmp_path / "packed", "--quantization", "int4")
    expected = said_by(llama, load_format="dummy", quantization="int4")
    assert said_by(packed, load_format="dummy") == expected


def test_packing_a_packed_model_changes_no_weight(llama, tmp_path):
    once = pack(llama, tmp_path / "once", "--quantization", "int8")
    twice = pack(once, tmp_path / "twice")
    for path in once.glob("*.bin"):
        assert (twice / path.name).read_bytes() == path.read_bytes()
