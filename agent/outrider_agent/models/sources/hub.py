"""Hugging Face repositories: what one holds at a commit, and the manifest of a source in it."""

import posixpath
import re
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

import msgspec
from yarl import URL

from outrider_agent.models.convert import plan
from outrider_agent.models.gguf.header import MAX_TEMPLATE_BYTES
from outrider_agent.models.sources import file_choice
from outrider_agent.models.sources.parsing import RepositorySource, parse_hub_address
from outrider_agent.models.sources.web import NotFoundError, Web, hub_endpoint, is_hub, shown
from outrider_protos.errors import OutriderError
from outrider_protos.v1 import model_pb2 as pb

T = TypeVar("T")

_MAX_JSON_BYTES = 16 << 20
_MAX_PAGES = 50
_DEFAULT_CONVERSION = "Q8_0"


class _Revision(msgspec.Struct):
    sha: str


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Templates(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


class _LargeFile(msgspec.Struct):
    oid: str = ""


class _Entry(msgspec.Struct):
    type: str
    path: str
    size: int = 0
    lfs: _LargeFile | None = None


@dataclass(frozen=True)
class _Snapshot:
    name: str
    commit: str
    entries: dict[str, _Entry]

    def url(self, path: str) -> URL:
        return hub_endpoint().joinpath(self.name, "resolve", self.commit, path)

    def file(self, path: str, role: "pb.FileRole.ValueType" = pb.FILE_ROLE_WEIGHTS) -> pb.ModelFile:
        entry = self.entries[path]
        # Only large files have a SHA-256, and a gated repository masks it.
        sha256 = entry.lfs.oid if entry.lfs else ""
        return pb.ModelFile(
            name=posixpath.basename(path),
            location=shown(self.url(path)),
            size=entry.size,
            sha256=sha256 if re.fullmatch(r"[0-9a-f]{64}", sha256) else "",
            role=role,
        )


def repository_at(url: URL) -> RepositorySource | None:
    """The source behind an address copied from the hub's web pages."""
    return parse_hub_address(url.raw_path_qs.removeprefix("/")) if is_hub(url) else None


def on_own_hub(url: URL, commit: str) -> URL | None:
    """A location that is pinned to the commit, at this host's HF_ENDPOINT: hosts may differ."""
    match = re.search(rf"/([^/]+/[^/]+/resolve/{re.escape(commit)}/.+)", url.raw_path)
    return hub_endpoint().joinpath(match[1], encoded=True) if commit and match else None


async def resolve(web: Web, source: RepositorySource) -> tuple[pb.Manifest, pb.ModelHeader | None]:
    """The manifest and, if the files are to be converted, the header that the result will have."""
    snapshot = await _snapshot(web, source)
    if not source.file and not any(map(file_choice.is_weights, snapshot.entries)):
        return await _conversion(web, source, snapshot)
    parts = file_choice.choose_weights(source, snapshot.entries)
    files = [snapshot.file(part) for part in parts]
    if projector := file_choice.choose_projector(parts[0], snapshot.entries):
        files.append(snapshot.file(projector, pb.FILE_ROLE_PROJECTOR))
    return pb.Manifest(revision=snapshot.commit, files=files), None


async def resolve_projector(web: Web, source: RepositorySource) -> pb.Manifest:
    snapshot = await _snapshot(web, source)
    path = file_choice.choose_named_projector(source, snapshot.entries)
    return pb.Manifest(revision=snapshot.commit, files=[snapshot.file(path)])


async def resolve_adapter(web: Web, source: RepositorySource) -> pb.Manifest:
    snapshot = await _snapshot(web, source)
    path = file_choice.choose_adapter(source, snapshot.entries)
    return pb.Manifest(revision=snapshot.commit, files=[snapshot.file(path)])


async def resolve_draft(web: Web, source: RepositorySource) -> pb.Manifest:
    snapshot = await _snapshot(web, source)
    if not source.file and not any(map(file_choice.is_weights, snapshot.entries)):
        reason = OutriderError("A draft model is not converted, so name a GGUF of it.")
        raise _no_gguf(source, reason)
    first, *_ = file_choice.choose_weights(source, snapshot.entries)
    return pb.Manifest(revision=snapshot.commit, files=[snapshot.file(first)])


async def _conversion(
    web: Web, source: RepositorySource, snapshot: _Snapshot
) -> tuple[pb.Manifest, pb.ModelHeader]:
    convert_to = (source.quantization or _DEFAULT_CONVERSION).upper()
    try:
        names = plan.input_files([path for path in snapshot.entries if "/" not in path])
    except OutriderError as error:
        raise _no_gguf(source, error) from None
    config, _ = await _get_json(web, snapshot.url("config.json"), dict[str, Any])
    try:
        header = plan.predict_header(config, convert_to)
    except OutriderError as error:
        raise _no_gguf(source, error) from None
    await _add_templates(web, snapshot, header)
    files = [snapshot.file(name) for name in names]
    manifest = pb.Manifest(
        revision=snapshot.commit, files=files, convert_to=convert_to, converter=plan.REVISION
    )
    return manifest, header


async def _add_templates(web: Web, snapshot: _Snapshot, header: pb.ModelHeader) -> None:
    """Give the header the chat templates that the converter will choose."""
    found: str | list[_NamedTemplate] | None = None
    if "chat_template.jinja" in snapshot.entries:
        async with web.get(snapshot.url("chat_template.jinja")) as reply:
            found = (await reply.read(_MAX_JSON_BYTES)).decode(errors="ignore")
    for name in ("tokenizer_config.json", "chat_template.json"):
        if not found and name in snapshot.entries:
            found = (await _get_json(web, snapshot.url(name), _Templates))[0].chat_template
    templates = [_NamedTemplate("default", found)] if isinstance(found, str) else found or []
    by_name = {each.name: each.template for each in templates}
    if all(len(each.encode()) <= MAX_TEMPLATE_BYTES for each in by_name.values()):
        header.chat_template = by_name.get("default", "")
        header.tool_use_template = by_name.get("tool_use", "")


def _no_gguf(source: RepositorySource, reason: OutriderError) -> OutriderError:
    search = f"{shown(hub_endpoint() / 'models')}?other=base_model:quantized:{source.name}"
    return OutriderError(f"{source.name} has no GGUF files. {reason} See {search}")


async def _snapshot(web: Web, source: RepositorySource) -> _Snapshot:
    commit = await _commit(web, source)
    try:
        entries = await _list_files(web, source, commit)
    except NotFoundError:
        # A mirror may list only branches, and a branch may move while it is listed.
        entries = await _list_files(web, source, source.revision)
        if await _commit(web, source) != commit:
            raise OutriderError(f"{source.name} changed while it was listed. Try again.") from None
    return _Snapshot(source.name, commit, entries)


def _api(source: RepositorySource, route: str, revision: str) -> URL:
    repository = hub_endpoint() / "api/models" / source.name
    return repository.joinpath(route, quote(revision, safe=""), encoded=True)


async def _commit(web: Web, source: RepositorySource) -> str:
    revision, _ = await _get_json(web, _api(source, "revision", source.revision), _Revision)
    return revision.sha


async def _list_files(web: Web, source: RepositorySource, revision: str) -> dict[str, _Entry]:
    entries: dict[str, _Entry] = {}
    page = _api(source, "tree", revision).with_query(recursive="true")
    for _ in range(_MAX_PAGES):
        listed, next_page = await _get_json(web, page, list[_Entry])
        entries |= {entry.path: entry for entry in listed if entry.type == "file"}
        if next_page is None:
            return entries
        # A mirror may pass on the hub's own link.
        page = page.with_query(next_page.query)
    raise OutriderError(f"{source.name} has too many files to list. Use a smaller repository.")


async def _get_json(web: Web, url: URL, shape: type[T]) -> tuple[T, URL | None]:
    async with web.get(url) as reply:
        body = await reply.read(_MAX_JSON_BYTES)
    try:
        return msgspec.json.decode(body, type=shape), reply.next_page
    except msgspec.DecodeError:
        raise OutriderError(
            f"{shown(url)} is not the JSON expected. Check the repository and HF_ENDPOINT."
        ) from None
