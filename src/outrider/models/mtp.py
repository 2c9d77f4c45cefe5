"""Multi-token prediction: the draft layer that DeepSeek trains with its models."""

from torch import Tensor

from outrider.core.batch import Batch, Intermediates
from outrider.layers.hyper import HyperConnection
from outrider.layers.scope import Scope
from outrider.modeling.block import Block
from outrider.modeling.decoder import OUTPUT, Decoder, DecoderConfig
from outrider.modeling.draft_head import Head
from outrider.models.deepseek_v3 import DeepseekConfig
from outrider.models.deepseek_v4 import DeepseekV4Config, DeepseekV4Layer
from outrider.ops.sparse import HeadPart, SparseBackend


def declare_mtp(config: DecoderConfig, target: Decoder) -> Head | None:
    if isinstance(config, DeepseekV4Config):
        return V4Mtp(config, target)
    return V3Mtp(config, target) if isinstance(config, DeepseekConfig) else None


class V3Mtp(Head):
    """Its states are normed: the target's after its final norm, and its own after its own."""

    def __init__(self, config: DeepseekConfig, target: Decoder) -> None:
        width, epsilon, index = config.hidden_size, config.rms_norm_eps, config.num_hidden_layers
        self.scope = scope = Scope(f"model.layers.{index}.")
        self.rope, self.input_widths = config.rope(), {OUTPUT: width, "state": width}
        self.embedding, self.output = map(target.lend, (target.embedding, target.head))
        self._target_norm = target.norm
        self._token_norm = scope.norm("enorm", width, epsilon)
        self._state_norm = scope.norm("hnorm", width, epsilon)
        self._merge = scope.linear(2 * width, "sensitive", eh_proj=width)
        self._layer = Block(config, self.rope, scope, index)
        self._norm = scope.norm("shared_head.norm", width, epsilon)
        # Copies of the target's
        scope.spare_prefixes += [f"{scope.prefix}embed_tokens.", f"{scope.prefix}shared_head.head."]

    def absorb(self, ops: SparseBackend, batch: Batch) -> Intermediates:
        state = ops.join((batch.received[OUTPUT], self._target_norm.norm))
        self._layer.remember(ops, self._input(ops, state, batch), batch)
        return {"state": state}

    def draft(self, ops: SparseBackend, batch: Batch) -> Intermediates:
        x = self._layer(ops, self._input(ops, batch.received["state"], batch), batch, {})
        state = ops.join((x, self._norm.norm))
        return {"logits": ops.linear(state, self.output.matrix), "state": state}

    def _input(self, ops: SparseBackend, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        both = ops.join((tokens, self._token_norm.norm), (state, self._state_norm.norm))
        return ops.linear(both, self._merge.matrix)


class V4Mtp(Head):
    """Its states are all the streams, neither collapsed nor normed."""

    def __init__(self, config: DeepseekV4Config, target: Decoder) -> None:
        width, epsilon, self._streams = config.hidden_size, config.rms_norm_eps, config.hc_mult
        self.scope = scope = Scope("mtp.0.")
        self.rope = config.rope("main")
        self.input_widths = dict.fromkeys((OUTPUT, "state"), self._streams * width)
        self.embedding, self.output = map(target.lend, (target.embedding, target.head))
        self._width = width
        self._token_norm = scope.norm("enorm", width, epsilon)
        self._state_norm = scope.norm("hnorm", width, epsilon)
        self._from_token = scope.linear(width, e_proj=width)
        self._from_state = scope.linear(width, h_proj=width)
        self._layer = DeepseekV4Layer(config, self.rope, scope, config.num_hidden_layers)
        self._last_mix = HyperConnection(scope, "hc_head", config.hyper_shape(), only_reads=True)
        self._norm = scope.norm("norm", width, epsilon)
        scope.spare_prefixes += ["mtp.0.emb", "mtp.0.head."]  # copies of the target's

    def absorb(self, ops: SparseBackend, batch: Batch) -> Intermediates:
        state = batch.received[OUTPUT]
        self._layer.remember(ops, self._input(ops, state, batch), batch)
        return {"state": state}

    def draft(self, ops: SparseBackend, batch: Batch) -> Intermediates:
        state = self._layer(ops, self._input(ops, batch.received["state"], batch), batch, {})
        collapsed, _ = self._last_mix.read(ops, state)
        return {
            "logits": ops.linear(collapsed, self.output.matrix, self._norm.norm),
            "state": state,
        }

    def _input(self, ops: SparseBackend, state: Tensor, batch: Batch) -> Tensor:
        tokens = ops.embed(batch.tokens, self.embedding.matrix)
        from_token = ops.linear(tokens, self._from_token.matrix, self._token_norm.norm)
        streams = []
        for start in range(0, self._streams * self._width, self._width):
            stream = ops.join_heads(batch, 1, HeadPart(state, slice(start, start + self._width)))
            streams.append(
                ops.linear(stream, self._from_state.matrix, self._state_norm.norm, from_token)
            )
        return ops.join(*((stream, None) for stream in streams))
