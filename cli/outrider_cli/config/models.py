"""[models.NAME]. Its keys are the fields of ModelSettings, and so are its checks."""

import re
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, inspect, structs

from outrider_cli.config.document import Node, spelling
from outrider_cli.options import comma_list
from outrider_protos.errors import OutriderError
from outrider_proxy.catalog import engine_settings
from outrider_proxy.catalog.references import check_variant
from outrider_proxy.catalog.validation import check, check_template
from outrider_proxy.errors import ApiError
from outrider_proxy.fleet.models import Model, ModelSettings
from outrider_proxy.fleet.sampling import Defaults
from outrider_proxy.fleet.token_counts import parse_tokens

S = TypeVar("S", bound=Struct)

_ELSEWHERE = {key: f"Write it as defaults.{key}." for key in Defaults.__struct_fields__}
_AS_OPTIONS = {"engine_arg": "engine_args", "adapter": "adapters"}


def read_models(table: Node, *, is_used: bool) -> dict[str, ModelSettings]:
    """Read every model. Unless `is_used`, as on an agent, their templates need not exist."""
    if isinstance(table.value, list):
        raise table.error("Give each model a heading of its own, as [models.NAME].")
    models: dict[str, Model] = {}
    for node in table.children():
        name = node.keys[-1]
        _check_heading(node)
        entries = node.entries(ModelSettings.__struct_fields__, _ELSEWHERE, _AS_OPTIONS)
        if "source" not in entries:
            raise node.error('It has no source. Add one, such as source = "owner/repo:Q4_K_M".')
        settings = _struct(entries, ModelSettings)
        settings = structs.replace(settings, source=_source(entries["source"], settings.source))
        if settings.projector:
            projector = _source(entries["projector"], settings.projector)
            settings = structs.replace(settings, projector=projector)
        settings = _with_engine_settings(entries, settings)
        if settings.chat_template and is_used:
            settings = structs.replace(settings, chat_template=_template(entries["chat_template"]))
        model = Model(name, settings)
        try:
            check(model, models.values())
            check_variant(settings)
        except OutriderError as error:
            raise node.error(_in_terms_of_keys(str(error))) from None
        models[name] = model
    return {name: model.settings for name, model in models.items()}


def _with_engine_settings(entries: dict[str, Node], settings: ModelSettings) -> ModelSettings:
    adapters = tuple(_source(entries["adapters"], each) for each in settings.adapters)
    if settings.draft_source:
        settings = structs.replace(settings, draft=_source(entries["draft"], settings.draft_source))
    try:
        return engine_settings.checked(structs.replace(settings, adapters=adapters))
    except ApiError as error:
        raise entries[str(error.param)].error(str(error)) from None


def _check_heading(node: Node) -> None:
    """Refuse a heading that is no model. TOML reads [models.qwen2.5] as "5" inside "qwen2"."""
    if not isinstance(node.value, dict):
        raise node.error('A model is a [models.NAME] heading, with source = "..." under it.')
    for child in node.children():
        parts = [node.keys[-1]]
        while isinstance(child.value, dict) and child.value:
            parts.append(child.keys[-1])
            if any(key.lower() == "source" for key in child.value):
                raise child.error(f'Put a name with dots in quotes: [models."{".".join(parts)}"].')
            child = next(child.children())


def _struct(entries: dict[str, Node], kind: type[S]) -> S:
    types = {field.name: field.type for field in structs.fields(kind)}
    return kind(**{key: _value(node, types[key]) for key, node in entries.items()})


def _value(node: Node, annotation: Any) -> Any:
    value, shape = node.value, inspect.type_info(annotation)
    if isinstance(shape, inspect.UnionType):
        shape = shape.types[0]
        if str(value).lower() == "auto" and not isinstance(shape, inspect.StrType):
            return None
    if isinstance(shape, inspect.StructType):
        return _struct(node.entries(shape.cls.__struct_fields__), shape.cls)
    key = spelling(node.keys[-1])
    if isinstance(value, str) and isinstance(shape, inspect.LiteralType):
        value = value.lower()
    elif isinstance(value, str) and isinstance(shape, inspect.VarTupleType):
        value = [value]
    try:
        if key == "context" and isinstance(value, str):
            value = parse_tokens(value)
        value = msgspec.convert(value, annotation, strict=False)
    except ValueError:
        raise node.error(f"Give it {_describe(shape)}.") from None
    return comma_list(",".join(value)) if key in ("on", "aliases") else value


def _describe(shape: inspect.Type) -> str:
    match shape:
        case inspect.LiteralType():
            return f"one of {', '.join(map(str, shape.values))}"
        case inspect.IntType() | inspect.FloatType():
            bounds = {"from": shape.ge, "over": shape.gt, "up to": shape.le, "under": shape.lt}
            said = [f"{words} {limit:.10g}" for words, limit in bounds.items() if limit is not None]
            number = "a whole number" if isinstance(shape, inspect.IntType) else "a number"
            return f"{number}, {' '.join(said)}" if said else number
        case inspect.BoolType():
            return "true or false"
        case inspect.DictType():
            return "a table, as { enable_thinking = false }"
        case inspect.VarTupleType():
            return 'a list of texts, as ["a", "b"]'
        case inspect.StrType(max_length=int(most)):
            return f'"text", of {shape.min_length or 0} to {most:,} characters'
    return "a value of the kind that `outrider model add --help` shows"


def _source(node: Node, source: str) -> str:
    """Resolve a path. A bare name that is no file here is a repository, or in a --models-dir."""
    try:
        if source.startswith(("./", "../")) or (node.file.parent / source).is_file():
            return str(node.path(source))
    except OSError:  # A long URL is no file's name.
        pass
    return source


def _template(node: Node) -> str:
    if "{%" in node.value or "{{" in node.value:
        raise node.error("This takes the path of a template. Put the text in a file of its own.")
    path = node.path(node.value)
    try:
        text = path.read_text(encoding="utf-8-sig")
        msgspec.convert({"source": "-", "chat_template": text}, ModelSettings)
        check_template(text)
    except OutriderError as error:
        raise node.error(f"{path}: {error}") from None
    except OSError as error:
        raise node.error(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except ValueError:
        raise node.error(f"{path} is no template. It must be UTF-8 text, up to 256 KiB.") from None
    return text


def _in_terms_of_keys(message: str) -> str:
    message = message.replace(", or change that model with `outrider model set`", "")
    return re.sub(r"--([a-z-]+)", lambda flag: flag[1].replace("-", "_"), message)
