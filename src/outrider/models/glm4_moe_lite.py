"""GLM-4.7-Flash: a small DeepSeek-V3, whose architecture its GGUF files have."""

from outrider.models.deepseek_v3 import DeepseekV3


class Glm4MoeLite(DeepseekV3, kw_only=True):
    model_type = "glm4_moe_lite"
    architecture = "Glm4MoeLiteForCausalLM"
    defaults = {
        "max_position_embeddings": 202752,
        "rms_norm_eps": 1e-5,
        "q_lora_rank": 768,
        "qk_nope_head_dim": 192,
        "v_head_dim": 256,
        "first_k_dense_replace": 1,
        "n_routed_experts": 64,
        "num_experts_per_tok": 4,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 1.8,
    }
