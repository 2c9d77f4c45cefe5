"""GLM-5: DeepSeek-V3.2, but for the RoPE of its indexer."""

from typing import ClassVar

from outrider.modeling.family import Config, Names
from outrider.models.deepseek_v32 import DeepseekV32


class GlmMoeDsa(DeepseekV32, kw_only=True):
    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"
    gguf_architectures: ClassVar[Names] = ("glm-dsa",)
    indexer_interleaves_rope = True
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 2048,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "n_group": 1,
        "topk_group": 1,
        "index_n_heads": 32,
    }
    assumed = {"indexer_rope_interleave": True}
    other_keys = "index_share_for_mtp_iteration"

    @classmethod
    def complete(cls, config: Config) -> Config:
        every, offset = config.get("index_topk_freq", 1), config.get("index_skip_topk_offset", 2)
        layers = range(config["num_hidden_layers"])
        usual = ["S" if max(n - offset + 1, 0) % max(every, 1) else "F" for n in layers]
        kinds = config.get("indexer_types") or config.get("index_topk_pattern") or usual
        spelt = [{"F": "full", "S": "shared"}.get(each, each) for each in kinds]
        return super().complete(config) | {"indexer_types": spelt}
