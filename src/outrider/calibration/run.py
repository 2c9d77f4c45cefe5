"""A whole calibration: find text, share out the bytes, and round each layer."""

from collections.abc import Iterator

import torch

from outrider import resources
from outrider.calibration import text
from outrider.calibration.budget import allot
from outrider.calibration.layer import Layer, Share, Site
from outrider.calibration.moments import Moments
from outrider.calibration.rounding import round_matrix
from outrider.calibration.sensitivity import predict_losses
from outrider.config.options import EngineOptions
from outrider.core.batch import Intermediates
from outrider.loading.repository import Repository
from outrider.progress import milestones
from outrider.quant.layouts import GROUP_SIZES, Layout
from outrider.quant.quantized import Quantized
from outrider.runner.source import ModelSource, open_model

# Gradients cost three times as much as a plain pass, and ranking the matrices takes little text.
PROBED_PASSAGES = 4


def calibrate(
    options: EngineOptions, prompts: list[list[int]] | None
) -> Iterator[dict[str, Quantized]]:
    """Gives each decoder layer's matrices in turn, by name. Without prompts, the model writes its
    own text. Bad input is refused by the call itself, before anything is iterated."""
    if options.quantization is None:
        raise ValueError("calibration needs a quantization; set it to int4 or int8")
    if options.load_format == "dummy":
        raise ValueError("calibration needs the model's own weights, but load_format is dummy")
    source = open_model(Repository(options.model, options.revision), options)
    model = source.declare()
    threads = options.num_threads or resources.usable_cores()
    layers = [Layer(source, options, index, threads) for index in model.all_layers]
    if not any(layer.shares() for layer in layers):
        raise ValueError(
            f"{options.model} is stored in no more bits than {options.quantization} has, so there "
            "is nothing to calibrate; start from a model with more"
        )
    length = min(text.PASSAGE_TOKENS, options.max_model_len or model.rope.default_context)
    if prompts is None:
        passages = text.written(options, length)
    else:
        passages = text.given(prompts, length, model.vocab_size)
    return _round_layers(layers, passages, _choose_layouts(source, layers, passages))


def _choose_layouts(
    source: ModelSource, layers: list[Layer], passages: list[list[int]]
) -> dict[Share, Layout]:
    bits = source.precision.bits("projection")
    assert bits is not None
    plain = Layout(bits, GROUP_SIZES[bits])
    layouts = {share: plain for layer in layers for share in layer.shares()}
    if bits == 8:  # no layout has more
        return layouts
    return layouts | allot(predict_losses(layers, passages[:PROBED_PASSAGES]), plain)


def _round_layers(
    layers: list[Layer], passages: list[list[int]], layouts: dict[Share, Layout]
) -> Iterator[dict[str, Quantized]]:
    states: list[Intermediates] = [{} for _ in passages]
    with milestones("Calibrating") as report:
        for done, layer in enumerate(layers, 1):
            rounded = _round_layer(layer, passages, states, layouts)
            report(done / len(layers), f"{done} of {len(layers)} layers")
            yield rounded


@torch.no_grad()
def _round_layer(
    layer: Layer,
    passages: list[list[int]],
    states: list[Intermediates],
    layouts: dict[Share, Layout],
) -> dict[str, Quantized]:
    """Also moves `states` past the layer."""
    with layer.loaded() as loaded:
        for number, tokens in enumerate(passages):
            states[number] = loaded.run(tokens, states[number])
        return dict(pair for site in loaded.sites for pair in _round_site(site, layouts))


def _round_site(site: Site, layouts: dict[Share, Layout]) -> Iterator[tuple[str, Quantized]]:
    moments = Moments([member.seen.inputs for member in site.members])
    for index, member in enumerate(site.members):
        factors = moments.factors(index)
        for share in site.shares:
            rounded = round_matrix(member.weights(share), factors, layouts[share])
            yield from member.named(share, rounded)
