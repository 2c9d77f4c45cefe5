"""Turns the fields of the engine's options and of SamplingParams into flags."""

import functools
import inspect
import json
import logging
import types
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, Any, Union, get_args, get_origin

import msgspec
import typer

from outrider.cli.prompts import blaming
from outrider.config.nodes import settle_nodes
from outrider.config.options import EngineOptions
from outrider.loading.origin import check_exists, check_is_model
from outrider.sampling_params import SamplingParams
from outrider.validation import Settings, choices_of, quoted, user_path

SHORT_FLAGS = {
    "pipeline_parallel_size": ["-pp"],
    "tensor_parallel_size": ["-tp"],
    "prefill_context_parallel_size": ["-pcp"],
    "decode_context_parallel_size": ["-dcp"],
    "speculative_config": ["-sc"],
}
SAMPLING_PANEL = "Sampling (unset: as the model suggests)"
LOUDNESS = {
    "verbose": typer.Option("--verbose", "-v", help="Also log the options, and each probe."),
    "quiet": typer.Option("--quiet", help="Log only warnings and errors."),
}
DRAFTING = ("generate", "chat", "serve", "plan")  # these draft unless they are told not to
BY_DEFAULT = {"method": "auto", "cpu_only": True}

Command = Callable[..., None]
path_option = functools.partial(typer.Option, parser=user_path, metavar="PATH")


def with_only_flags(*names: str) -> Callable[[Command], Command]:
    return functools.partial(with_flags, only=names)


def with_flags(command: Command, only: tuple[str, ...] = ()) -> Command:
    """Replaces the parameter `options` by a model argument and the engine's flags, and the
    parameter `sampling`, if there is one, by the sampling flags. `sampling` holds those given."""
    own = dict(inspect.signature(command).parameters)
    del own["options"]
    model, *engine_fields = msgspec.structs.fields(EngineOptions)
    engine_fields = [field for field in engine_fields if field.name in only or not only]
    sampling_fields = msgspec.structs.fields(SamplingParams) if own.pop("sampling", None) else ()
    engine_fields = [
        x for x in engine_fields if x.name not in {each.name for each in sampling_fields}
    ]

    @functools.wraps(command)
    def run(model: str, verbose: bool, quiet: bool, **values: Any) -> None:
        if verbose or quiet:
            logging.getLogger("outrider").setLevel(logging.DEBUG if verbose else logging.WARNING)
        keywords = {name: values[name] for name in own}
        if sampling_fields:
            keywords["sampling"] = _given(values, sampling_fields)
            SamplingParams(max_tokens=None).replace(**keywords["sampling"])  # before the load
        options = settle_nodes(EngineOptions(model=model, **_given(values, engine_fields)), True)
        _check_paths(options)
        if command.__name__ in DRAFTING and values["speculative_config"] is None:
            options = options.replace(speculative_config=BY_DEFAULT)
        if options.node_rank and command.__name__ != "plan":
            from outrider.executor.cluster.node import serve_as_node  # slow

            serve_as_node(starting(options))  # prompts and ports are for node 0
        else:
            command(options=options, **keywords)

    first = Annotated[str, typer.Argument(help=_description(model.type), metavar="MODEL")]
    parameters = [
        inspect.Parameter("model", inspect.Parameter.POSITIONAL_OR_KEYWORD, annotation=first),
        *own.values(),
        *(
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=False,
                annotation=Annotated[bool, option],
            )
            for name, option in LOUDNESS.items()
        ),
        *(_flag(field, SAMPLING_PANEL, False) for field in sampling_fields),
        *(_flag(field, "Engine", True) for field in engine_fields),
    ]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def starting(options: EngineOptions) -> EngineOptions:
    """Says so, after the quick checks and before the slow imports."""
    logger = logging.getLogger("outrider")
    logger.info("Outrider %s is opening %s", version("outrider"), options.model)
    shown = {k: v for k, v in msgspec.to_builtins(options).items() if v is not None}
    logger.debug("Options: %s", ", ".join(f"{name}={quoted(x)}" for name, x in shown.items()))
    return options


def _check_paths(options: EngineOptions) -> None:
    """A slip is refused at once, not after the seconds that PyTorch takes to import."""
    check_is_model(options.model, options.revision)
    if options.lora:
        with blaming("--lora"):
            check_exists(options.lora)
    is_first = not options.node_rank  # other nodes need no tokenizer and no draft model
    if options.tokenizer and is_first and not options.skip_tokenizer_init:
        with blaming("--tokenizer"):
            check_exists(options.tokenizer)
    drafter = options.speculation()
    if drafter and drafter.model is not None and (is_first or drafter.method != "draft_model"):
        with blaming("--speculative-config"):
            check_is_model(drafter.model, drafter.revision)


def _flag(field: msgspec.structs.FieldInfo, panel: str, show_default: bool) -> inspect.Parameter:
    name, kind, choices = field.name.replace("_", "-"), _kind(field.type), choices_of(field.type)
    option = typer.Option(
        f"--{name}/--no-{name}" if kind is bool else f"--{name}",
        *SHORT_FLAGS.get(field.name, ()),
        help=_description(field.type) + (f" One of: {', '.join(choices)}." if choices else ""),
        metavar={dict: "JSON", list[int]: "N,N,..."}.get(kind),
        show_default=show_default and field.default is not None and str(field.default),
        rich_help_panel=panel,
        hidden=field.name == "stored_format",  # which --quantization awq sets
    )
    parsed_as: Any = kind if kind in (bool, int, float, list[str]) else str
    annotation = Annotated[parsed_as | None, option]
    return inspect.Parameter(
        field.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _given(values: dict[str, Any], fields: Any) -> dict[str, Any]:
    given = (field for field in fields if values[field.name] is not None)
    return {field.name: _parse(field, values[field.name]) for field in given}


def _parse(field: msgspec.structs.FieldInfo, value: Any) -> Any:
    kind, flag = _kind(field.type), "--" + field.name.replace("_", "-")
    try:
        if kind is dict:
            return None if value.lower() in ("none", "null") else json.loads(value)
        if kind == list[int]:
            return [int(item) for item in value.strip("[]").split(",")]
    except ValueError as error:
        expected = "a JSON object" if kind is dict else "whole numbers with commas between"
        raise ValueError(f"{flag}: expected {expected} (given {quoted(value)}): {error}") from None
    return value


def _kind(annotation: Any) -> Any:
    """The widest type that a field takes, without None and without constraints."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return _kind(arguments[0])
    if origin in (Union, types.UnionType):
        return _kind([each for each in arguments if each is not types.NoneType][-1])
    if origin is list:
        return types.GenericAlias(list, _kind(arguments[0]))
    if isinstance(annotation, type) and issubclass(annotation, Settings):
        return dict
    return origin or annotation


def _description(annotation: Any) -> str:
    return annotation.__metadata__[-1].description
