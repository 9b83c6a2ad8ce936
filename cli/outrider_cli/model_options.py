"""A model's settings, as options. The proxy checks them; docs/models.md explains them."""

import json
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from outrider_cli.options import comma_list, flag, group
from outrider_protos.engine_flags import ENGINE_KINDS
from outrider_proxy.fleet.token_counts import parse_tokens

_KV_TYPES = ("f16", "bf16", "f32", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")


class _OrAuto(click.ParamType[Any]):
    """A value, or "auto" to go back to the default."""

    def __init__(self, inner: click.ParamType[Any]) -> None:
        self.name = inner.name
        self._inner = inner

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        return None if str(value).lower() == "auto" else self._inner.convert(value, param, ctx)


class _Tokens(click.IntRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return super().convert(parse_tokens(str(value)), param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _choice(*choices: str) -> click.Choice[str]:
    return click.Choice(choices, case_sensitive=False)


def _number(name: str, least: int, text: str) -> Any:
    return flag(name, type=_OrAuto(click.IntRange(min=least)), metavar="N", help=text)


def _template(context: click.Context, option: click.Parameter, path: Path | None) -> str | None:
    try:
        return path.read_text(encoding="utf-8-sig") if path else None
    except (OSError, UnicodeDecodeError) as error:
        raise click.BadParameter(f"{path} cannot be read as UTF-8 text: {error}") from error


def _defaults(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> Any:
    defaults: dict[str, Any] = {}
    for name, _, value in (pair.partition("=") for pair in pairs if pair):
        if name == "stop":
            defaults.setdefault(name, []).append(value)
            continue
        try:
            if name == "reasoning_effort":
                defaults[name] = value.lower()
            elif name == "chat_template_kwargs":
                defaults[name] = json.loads(value)
            else:
                defaults[name] = int(value) if value.lstrip("-").isdecimal() else float(value)
        except ValueError:
            raise click.BadParameter(
                "write it as NAME=NUMBER, stop=TEXT, reasoning_effort=WORD, or "
                """'chat_template_kwargs={"enable_thinking": false}'."""
            ) from None
    return defaults


class _CommandLine(click.types.StringParamType):
    """Its variable is taken whole, since the spaces inside quotes divide nothing."""

    envvar_list_splitter = "\0"


def _adapters(context: click.Context, option: click.Parameter, sources: tuple[str, ...]) -> Any:
    return tuple(absolute(each) for each in sources if each.lower() not in ("", "auto"))


def absolute(source: str) -> str:
    """Make a relative path absolute, since the agent has another working directory."""
    return str(Path(source).absolute()) if source.startswith(("./", "../")) else source


placement = group(
    flag(
        "--context",
        type=_OrAuto(_Tokens(min=64)),
        metavar="N",
        help="Tokens per request, as 32768 or 32k.  [default: auto]",
    ),
    _number("--slots", 1, "Requests at once per replica.  [default: auto]"),
    flag(
        "--on",
        metavar="HOST[:GPU],...",
        callback=lambda _context, _option, text: comma_list(text or ""),
        help="Run only on these hosts or GPUs.",
    ),
    flag("--prefer", type=_choice("fewest-gpus", "speed"), help="[default: fewest-gpus]"),
    flag("--gpu-only/--no-gpu-only", help="Forbid partial offload and the CPU."),
    _number("--min-speed", 1, "Least acceptable tokens/s."),
    _number("--min-prompt-speed", 1, "Least acceptable prompt tokens/s."),
    flag("--kv-type", type=_choice(*_KV_TYPES), metavar="T", help="f16 (default), q8_0, q4_0…"),
    flag("--flash-attention/--no-flash-attention", default=True, help="On where it has a kernel."),
    flag(
        "--pooling",
        type=_OrAuto(_choice("mean", "cls", "last", "rank")),
        metavar="mean|cls|last|rank",
        help="Make embeddings, pooled this way, or rerank. Models made for it need not say so.",
    ),
    flag(
        "--projector",
        type=_OrAuto(click.STRING),
        metavar="SOURCE|none",
        callback=lambda _context, _option, source: source and absolute(source),
        help="A vision model's mmproj file.  [default: the one that comes with the source]",
    ),
    flag(
        "--draft",
        metavar="SOURCE|ngram|mtp|none",
        callback=lambda _context, _option, source: source and absolute(source),
        help="Guess tokens ahead: with a small model, from the request's own text, or with the "
        "model's prediction layers. Logprobs are then refused.  [default: none]",
    ),
)

# An agent has options of the first two names, so a model's have variables of their own.
engine = group(
    click.option(
        "--engine",
        envvar="OUTRIDER_MODEL_ENGINE",
        metavar="KIND",
        help=f"Run only on this kind: {', '.join(ENGINE_KINDS)}.  [default: auto]",
    ),
    click.option(
        "--engine-arg",
        "engine_args",
        envvar="OUTRIDER_MODEL_ENGINE_ARG",
        type=_CommandLine(),
        multiple=True,
        metavar="ARG",
        help="llama-server's flags, for any engine, one by one or in quotes; repeatable.",
    ),
    flag(
        "--adapter",
        "adapters",
        multiple=True,
        metavar="SOURCE|none",
        callback=_adapters,
        help="A LoRA adapter's GGUF file; repeatable. `none` drops those that the source has.",
    ),
)

serving = group(
    _number("--replicas", 0, "How many stay loaded.  [default: 0, the first request loads one]"),
    _number("--max-replicas", 1, "How many may be loaded under a standing queue."),
    flag("--priority", type=int, metavar="N", help="A higher one takes memory from a lower."),
    _number("--idle-seconds", 0, "Unload spare replicas after this long.  [default: 900]"),
    flag("--alias", "aliases", multiple=True, metavar="NAME", help="Another name; repeatable."),
    flag(
        "--chat-template",
        type=_OrAuto(click.Path(exists=True, dir_okay=False, path_type=Path)),
        metavar="FILE",
        callback=_template,
        help="A Jinja template to use in place of the model's own.",
    ),
    flag(
        "--default",
        "defaults",
        multiple=True,
        metavar="NAME=VALUE",
        callback=_defaults,
        help="A sampling setting for requests that leave it out, as temperature=0.6; repeatable.",
    ),
    flag(
        "--attached",
        multiple=True,
        metavar="NAME",
        callback=lambda _context, _option, names: comma_list(",".join(names)),
        help="Also serve it from the attached servers that have this model; repeatable.",
    ),
    flag("--system", metavar="TEXT", help="The system prompt of chats that bring none."),
    flag(
        "--inherit/--no-inherit",
        default=True,
        help="Whether a variant takes the system prompt and defaults that it lacks from its base.",
    ),
    flag(
        "--fallback",
        metavar="MODEL|none",
        callback=lambda _context, _option, name: None if name in ("", "none", "auto") else name,
        help="The model that answers while this one has no working place.",
    ),
    engine,
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    """Return only the settings that the user gave, so that the rest keep their values."""
    context = click.get_current_context()
    settings = {
        name: value
        for name, value in options.items()
        if context.get_parameter_source(name) != ParameterSource.DEFAULT
    }
    if "aliases" in settings:
        settings["aliases"] = comma_list(",".join(settings["aliases"]))
    return settings
