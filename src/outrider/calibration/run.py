"""A whole calibration: find text, share out the bytes, and round each layer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from outrider import resources
from outrider.calibration import text
from outrider.calibration.budget import allot
from outrider.calibration.layer import Layer, Site
from outrider.calibration.moments import Moments
from outrider.calibration.rounding import round_matrix
from outrider.calibration.sensitivity import predict_losses
from outrider.calibration.shares import Share, shares_of
from outrider.config.options import EngineOptions
from outrider.core.batch import Intermediates
from outrider.loading.repository import Repository
from outrider.progress import milestones
from outrider.quant.layouts import Layout
from outrider.quant.quantized import Quantized
from outrider.runner.source import open_model

# Gradients cost many times as much as a plain pass, and ranking the matrices takes little text.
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
    source = open_model(Repository.of(options), options)
    model = source.declare()
    shares = [
        share
        for scope in model.scopes
        for weight in scope.weights
        for share in shares_of(weight, source.precision)
    ]
    if not shares:
        raise ValueError(
            f"{options.model} is stored in no more bits than {options.quantization} has, so there "
            "is nothing to calibrate; start from a model with more"
        )
    length = min(text.PASSAGE_TOKENS, options.max_model_len or model.rope.default_context)
    if prompts is None:
        passages = text.written(options, length)
    else:
        passages = text.given(prompts, length, model.vocab_size)
    torch.set_num_threads(options.num_threads or resources.usable_cores())
    loaders = [partial(Layer, source, options, index) for index in model.all_layers]
    plain = source.precision.layout(None, "projection")
    assert plain is not None
    layouts = dict.fromkeys(shares, plain)
    if plain.bits < 8:  # no layout has more
        with _quick_products():
            layouts |= allot(predict_losses(loaders, passages[:PROBED_PASSAGES]), plain)
    return _round_layers(loaders, passages, layouts)


@contextmanager
def _quick_products() -> Iterator[None]:
    """Lets oneDNN take over matrix products from MKL, which is slow on AMD's processors. It may
    round their factors to bfloat16, an error far below the damping of the moments."""
    before = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(before)


def _round_layers(
    loaders: Sequence[Callable[[], Layer]], passages: list[list[int]], layouts: dict[Share, Layout]
) -> Iterator[dict[str, Quantized]]:
    states: list[Intermediates] = [{} for _ in passages]
    with milestones("Calibrating") as report:
        for done, load in enumerate(loaders, 1):
            rounded = _round_layer(load(), passages, states, layouts)
            report(done / len(loaders), f"{done} of {len(loaders)} layers")
            yield rounded


@_quick_products()
def _round_layer(
    layer: Layer,
    passages: list[list[int]],
    states: list[Intermediates],
    layouts: dict[Share, Layout],
) -> dict[str, Quantized]:
    """Also moves `states` past the layer."""
    for number, tokens in enumerate(passages):
        states[number] = layer.run(tokens, states[number])
    return dict(pair for site in layer.sites for pair in _round_site(site, layouts))


def _round_site(site: Site, layouts: dict[Share, Layout]) -> Iterator[tuple[str, Quantized]]:
    moments = Moments([member.seen.inputs for member in site.members])
    for index, member in enumerate(site.members):
        factors = moments.factors(index)
        for share in site.shares:
            rounded = round_matrix(member.weights(share), factors, layouts[share])
            yield from member.named(share, rounded)
