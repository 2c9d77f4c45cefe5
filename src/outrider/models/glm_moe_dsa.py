"""GLM-5: DeepSeek-V3.2, but for the RoPE of its indexer."""

from outrider.models.deepseek_v32 import DeepseekV32


class GlmMoeDsa(DeepseekV32, kw_only=True):
    model_type = "glm_moe_dsa"
    architecture = "GlmMoeDsaForCausalLM"
    gguf_architectures = ("glm-dsa",)
    indexer_interleaves_rope = True
