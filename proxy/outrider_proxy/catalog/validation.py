"""Finds the mistakes in a model's settings when they are typed, and not at its load."""

import contextlib
import difflib
import json
import re
from collections.abc import Collection, Iterable, Mapping

from msgspec import structs

from outrider_proxy.catalog import engine_settings
from outrider_proxy.catalog.attached import check_attached
from outrider_proxy.catalog.field_errors import converted
from outrider_proxy.catalog.lookup import LONGEST_NAME
from outrider_proxy.errors import ApiError, invalid
from outrider_proxy.estimate.buffers import ubatch_of
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.models import Model, ModelSettings, ModelSpec
from outrider_proxy.fleet.token_counts import parse_tokens
from outrider_proxy.fleet.urls import without_secrets
from outrider_proxy.fleet.yarn import scaled_context
from outrider_proxy.placement.sizing import check_model, pooling_of


def parse_settings(given: Mapping[str, object]) -> ModelSettings:
    """Read settings from JSON. A null restores a default; "defaults.top_p" sets that one alone."""
    present = {name: value for name, value in given.items() if value is not None}
    if single := [name for name in given if name.startswith("defaults.")]:
        before = parse_settings({"source": "-", "defaults": given.get("defaults")}).defaults
        after = {name.removeprefix("defaults."): present.pop(name, None) for name in single}
        present["defaults"] = structs.asdict(before) | after
    if isinstance(context := present.get("context"), str):
        try:
            present["context"] = parse_tokens(context)
        except ValueError as error:
            raise invalid(str(error), "context") from error
    if isinstance(arguments := present.get("engine_args"), str):
        present["engine_args"] = [arguments]
    return engine_settings.checked(converted(present, ModelSettings))


def check(model: Model, others: Iterable[ModelSpec]) -> None:
    """Refuses a model that cannot be stored beside the others."""
    taken = {name for other in others for name in (other.name, *other.settings.aliases)}
    for index, name in enumerate((model.name, *model.settings.aliases)):
        field = "aliases" if index else "name"
        if not name.isprintable() or name.strip(". ") == "" or len(name) > LONGEST_NAME:
            raise invalid(f"{name[:80]!r} cannot name a model. Use printable characters.", field)
        if name != without_secrets(name):
            raise invalid(
                "A name is public, so it cannot be a URL with credentials or a query.", field
            )
        if name in taken:
            raise ApiError(
                409,
                "model_exists",
                f"{name} already names a model. Choose another name, or change that model "
                "with `outrider model set`.",
                param=field,
            )
    settings = model.settings
    if settings.max_replicas is not None and settings.max_replicas < max(1, settings.replicas):
        raise invalid("--max-replicas must be at least 1, and at least --replicas.", "max_replicas")
    if settings.kv_type[0] in "qi" and not settings.flash_attention:
        raise invalid(
            "A quantised --kv-type needs flash attention. Drop one of the options.", "kv_type"
        )
    if pooling_of(model) and ubatch_of(settings.engine_args):
        message = "A model that embeds or reranks has one batch of its whole --context."
        raise invalid(f"{message} Give that in place of -b and -ub.", "engine_args")
    check_attached(model)
    engine_settings.check_draft(model)
    try:
        check_model(model)
    except ValueError as error:
        raise ApiError(422, "bad_source", f"{error} Use another file.", param="source") from error


def check_typed(model: Model, typed: Collection[str], hosts: Mapping[str, Host]) -> None:
    """Refuses mistakes in the `typed` settings. One in a stored setting stops no other change."""
    settings = model.settings
    if {"context", "engine_args"} & set(typed) and settings.context != model.context:
        _check_context(model)
    if "draft" in typed:
        engine_settings.check_draft(model)
    if "chat_template" in typed and settings.chat_template:
        check_template(settings.chat_template)
    if "on" in typed:
        for pin in settings.on:
            _check_gpu(pin, hosts)


def _check_context(model: Model) -> None:
    if not (model.settings.context and model.header):
        return
    if scaled_context(model.settings.engine_args, model.header):
        limit, remedy = "With this YaRN scale the model takes", "Or raise --rope-scale."
    else:
        limit, remedy = "This model was trained for", "YaRN permits more: see docs/engines.md."
    raise invalid(
        f"{limit} {model.context:,} tokens, and the engine serves no more. "
        f"Give a --context of at most {model.context}, or leave it out. {remedy}",
        "context",
    )


def check_template(text: str) -> None:
    """Checks its syntax, and that it reads the conversation. It is never run here."""
    import jinja2

    # A tokenizer_config.json can be valid Jinja, which would put all of its text in the prompt.
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(text), dict):
            message = "The chat template is a JSON file. Give the text of its `chat_template`."
            raise invalid(message, "chat_template")
    # Transformers' own tags, which llama.cpp skips.
    text = re.sub(r"\{%[-+]?\s*(end)?generation\s*[-+]?%\}", "", text)
    try:
        tree = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"]).parse(text)
    except jinja2.TemplateSyntaxError as error:
        problem = f"line {error.lineno}: {(error.message or '')[:200].rstrip('.')}"
    except RecursionError:
        problem = "it is nested too deeply"
    except (SyntaxError, ValueError):
        problem = "a number in it cannot be read"
    else:
        names = {each.name for each in tree.find_all(jinja2.nodes.Name)}
        # The engine has a template of its own for the one word "chatml".
        if "messages" in names or text == "chatml":
            return
        raise invalid(
            "The chat template never reads `messages`, so the model would not see the "
            "conversation. Give a Jinja template's text, and not its name.",
            "chat_template",
        )
    raise invalid(
        f"The chat template is not valid Jinja ({problem}). Mend it; Ollama's Go templates do not "
        "work here.",
        "chat_template",
    )


def unknown_hosts(pins: Iterable[str], hosts: Collection[str]) -> list[str]:
    """A warning for each host in --on that has not joined. It may yet, so it is not refused."""
    by_lower = {host.lower(): host for host in hosts}
    warnings = []
    for name in dict.fromkeys(pin.partition(":")[0] for pin in pins):
        if name not in hosts:
            near = difflib.get_close_matches(name[:80].lower(), by_lower, n=1)
            remedy = f"Did you mean {by_lower[near[0]]}?" if near else "Check the name."
            warnings.append(
                f"--on names {name[:80]!r}, and no host of that name has joined. {remedy}"
            )
    return warnings


def refuse_mistyped(pins: Iterable[str], hosts: Collection[str]) -> None:
    """Refuses a near miss of a host's name. Beside gpu1, gpu2 is taken for a host to come."""
    by_lower = {host.lower(): host for host in hosts}
    for name in (pin.partition(":")[0] for pin in pins):
        typed = name[:80].lower()
        near = difflib.get_close_matches(typed, by_lower, n=1, cutoff=0.75)
        if name in hosts or not near:
            continue
        if typed == near[0] or _series(typed) != _series(near[0]):
            raise invalid(
                f"No host is named {name[:80]!r}. Did you mean {by_lower[near[0]]}? If it is a new "
                "host, start its agent first.",
                "on",
            )


def _series(host: str) -> str:
    """What the names of numbered or lettered hosts share."""
    return re.sub(r"[-_]?\d+|[-_][a-z]$", "", host)


def _check_gpu(pin: str, hosts: Mapping[str, Host]) -> None:
    name, _, gpu = pin.partition(":")
    host = hosts.get(name)
    if gpu and host and not host.is_away and gpu.lower() not in host.reading.device_ids():
        devices = host.reading.devices
        listed = ", ".join(f"{i} ({each.id}, {each.name})" for i, each in enumerate(devices))
        remedy = f"Its GPUs are {listed}" if devices else f"It has none: give --on {name}"
        raise invalid(f"{name} has no GPU {gpu[:80]!r}. {remedy}.", "on")
