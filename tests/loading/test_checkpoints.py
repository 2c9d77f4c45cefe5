"""Checkpoints as people have them load alike; broken ones are refused by name."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from outrider import SamplingParams
from support import tiny_models
from support.helpers import complete, cpu_llm, draft_model, edit_json

GREEDY = SamplingParams(temperature=0, logprobs=1)


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "a model")


def result(folder, **options):
    with cpu_llm(folder, **options) as llm:
        return complete(llm, [1, 2, 3], GREEDY)


def take_tensors(folder):
    tensors = {name: each.clone() for name, each in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    return tensors


def write_shards(folder, single, save):
    tensors = take_tensors(folder)
    weight_map = {name: single.replace(".", f"-{index % 3}.") for index, name in enumerate(tensors)}
    for shard in set(weight_map.values()):
        save(
            {name: each for name, each in tensors.items() if weight_map[name] == shard},
            folder / shard,
        )
    (folder / f"{single}.index.json").write_text(json.dumps({"weight_map": weight_map}))


@pytest.mark.parametrize(
    ("single", "save"), [("model.safetensors", save_file), ("pytorch_model.bin", torch.save)]
)
def test_shards_among_other_files(llama, folder, single, save):
    write_shards(folder, single, save)
    save_file({"other.names": torch.zeros(1)}, folder / "consolidated.safetensors")
    torch.save({"learning_rate": 1}, folder / "training_args.bin")
    assert result(folder) == result(llama)
    (folder / single.replace(".", "-1.")).unlink()
    with pytest.raises(ValueError, match=r"lacks the shards \w+-1\."):
        cpu_llm(folder)


@pytest.mark.parametrize("zipped", [True, False])
def test_one_bin_file_of_either_age(llama, folder, zipped):
    tensors = take_tensors(folder) | {
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(16)
    }
    torch.save(tensors, folder / "pytorch_model.bin", _use_new_zipfile_serialization=zipped)
    assert result(folder) == result(llama)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bin_file_runs_no_code(folder):
    torch.save(
        take_tensors(folder) | {"extra": Payload(folder / "ran")}, folder / "pytorch_model.bin"
    )
    with pytest.raises(ValueError, match=r"pytorch_model\.bin holds something other than tensors"):
        cpu_llm(folder)
    assert not (folder / "ran").exists()


def test_tied_embeddings_under_either_name_or_both(tmp_path):
    folder = tiny_models.add_tokenizer(tiny_models.make("qwen2", tmp_path))
    expected, tensors = result(folder), take_tensors(folder)
    embedding = tensors.pop("model.embed_tokens.weight")
    for names in (["lm_head.weight"], ["lm_head.weight", "model.embed_tokens.weight"]):
        save_file(
            tensors | {name: embedding.clone() for name in names}, folder / "model.safetensors"
        )
        assert result(folder) == expected


def test_a_head_that_differs_is_used_whatever_the_config_says(llama, folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert result(folder) == result(llama)


def test_auto_keeps_the_stored_dtype(llama, folder):
    tensors = take_tensors(folder)
    save_file(
        {name: each.bfloat16() if each.ndim == 2 else each for name, each in tensors.items()},
        folder / "model.safetensors",
    )
    assert result(folder) == result(llama, dtype=torch.bfloat16) != result(llama)


UP = "model.layers.3.mlp.up_proj.weight"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({UP: None}, f"missing tensors: {UP}"),
        ({"model.layers.0.self_attn.q_proj.bias": torch.ones(128)}, r"unused: .*q_proj\.bias"),
        ({UP: torch.ones(3, 64)}, rf"{UP} has shape \[3, 64\]"),
        ({UP: torch.ones(128, 64, dtype=torch.int8)}, f"{UP} has the unsupported type I8"),
    ],
)
def test_wrong_tensors_are_named(folder, changes, message):
    tensors = {
        name: each for name, each in (take_tensors(folder) | changes).items() if each is not None
    }
    save_file(tensors, folder / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        cpu_llm(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"architectures": ["MambaForCausalLM"], "model_type": "mamba"},
            "unsupported architecture MambaForCausalLM",
        ),
        ({"hidden_act": "mish"}, "mish.*hidden_act"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "spiral"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"quantization_config": {"quant_method": "awq"}}, "awq"),
    ],
)
def test_wrong_configs_are_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(ValueError, match=message):
        cpu_llm(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "generation_config.json"])
def test_a_truncated_file_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"a model/{name} is "):
        cpu_llm(folder)


def test_a_git_lfs_pointer_is_recognised(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match="git lfs pull"):
        cpu_llm(folder)


def test_an_override_replaces_the_rope_scaling(folder):
    overridden = result(folder, hf_overrides={"rope_scaling": None})
    assert overridden != result(folder)
    edit_json(folder / "config.json", rope_parameters={"rope_theta": 5e5})
    assert overridden == result(folder)


def test_a_missing_folder(tmp_path):
    with pytest.raises(ValueError, match="no folder"):
        cpu_llm(tmp_path / "nothing")
    with pytest.raises(ValueError, match="no folder"):
        cpu_llm("~nobody-here/model")
    with pytest.raises(ValueError, match="name is empty"):
        cpu_llm("")


def test_generation_config_gives_the_defaults(llama, folder):
    edit_json(folder / "generation_config.json", do_sample=True, top_k=1, max_new_tokens=5)
    with cpu_llm(folder) as llm:
        assert complete(llm, [1, 2, 3], None).token_ids == result(llama).token_ids[:5]


def test_overrides_and_random_weights(folder):
    (folder / "model.safetensors").unlink()
    deep, shallow = (
        result(folder, load_format="dummy", hf_overrides={"num_hidden_layers": layers})
        for layers in (3, 1)
    )
    assert (
        deep
        == result(folder, load_format="dummy", hf_overrides={"num_hidden_layers": 3})
        != shallow
    )


def test_a_drafter_with_another_tokenizer_is_refused(llama, folder):
    path = folder / "tokenizer.json"
    spec = json.loads(path.read_text())
    vocabulary = spec["model"]["vocab"]
    vocabulary["!"], vocabulary["#"] = vocabulary["#"], vocabulary["!"]
    path.write_text(json.dumps(spec))
    with pytest.raises(ValueError, match=r"another tokenizer.*token 0 is '#', not '!'"):
        cpu_llm(llama, speculative_config=draft_model(folder))
