"""Gets a plan, from a proxy or from a fleet file. A local model is read here, not by an agent."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import msgspec

from outrider_agent.models.sources.ollama import NotInOllamaError
from outrider_agent.models.sources.parsing import local_path
from outrider_agent.models.storage.library import ModelLibrary
from outrider_cli.admin_client import AdminClient
from outrider_protos.convert import to_struct
from outrider_protos.errors import OutriderError
from outrider_protos.ollama_names import in_registry
from outrider_proxy.catalog import engine_settings
from outrider_proxy.catalog.field_errors import converted
from outrider_proxy.catalog.validation import check_typed
from outrider_proxy.fleet.fleet_file import read_fleet
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.models import Model, ModelSettings
from outrider_proxy.placement.plan import plan

_LARGEST_FILE = 64 * 1024 * 1024


def settings_of(given: dict[str, Any]) -> ModelSettings:
    try:
        settings = converted({k: v for k, v in given.items() if v is not None}, ModelSettings)
    except OutriderError as error:
        raise click.UsageError(str(error)) from error
    if settings.kv_type[0] in "qi" and not settings.flash_attention:
        raise click.UsageError("A quantised --kv-type needs flash attention.")
    return engine_settings.checked(settings)


def on_proxy(proxy: AdminClient, settings: ModelSettings) -> Any:
    body = msgspec.to_builtins(settings)
    if local_path(settings.source):
        body["header"] = msgspec.to_builtins(_header(settings))
    return proxy.call("POST", "plan", body=body)


def on_file(path: Path, settings: ModelSettings) -> Any:
    try:
        with click.open_file(path, "rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise ValueError(f"it is larger than {_LARGEST_FILE >> 20} MiB")
        fleet = read_fleet(content)
    except (OSError, ValueError) as error:
        raise OutriderError(
            f"{path} is not a fleet file: {error}. docs/placement.md shows one, and "
            "`outrider status --json` writes one."
        ) from error
    model = Model("", settings, header=_header(settings))
    check_typed(model, ["context", "draft"], fleet.hosts)
    try:
        return msgspec.json.decode(msgspec.json.encode(plan(model, fleet, time.time())))
    except ValueError as error:
        raise OutriderError(f"{error} Use another file.") from error


def _header(settings: ModelSettings) -> ModelHeader:
    try:
        return _read_header(settings)
    except NotInOllamaError:
        return _read_header(msgspec.structs.replace(settings, source=in_registry(settings.source)))


def _read_header(settings: ModelSettings) -> ModelHeader:
    given = [
        settings.source,
        settings.projector or "",
        settings.draft_source or "",
        *settings.adapters,
    ]
    paths = {each: path for each in given if each and (path := local_path(each))}
    with tempfile.TemporaryDirectory() as store:
        library = ModelLibrary(Path(store), allowed_files=list(paths.values()))
        source, projector, draft, *adapters = (str(paths.get(each, each)) for each in given)
        asked = library.inspect(source, projector=projector, draft=draft, adapter=adapters)
        return to_struct(asyncio.run(asked).header, ModelHeader)
