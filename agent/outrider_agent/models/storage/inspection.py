"""From a source to its manifest and header, without downloading it."""

import asyncio
import io
import os
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from outrider_agent.engines import dry_run
from outrider_agent.models.gguf.draft import Vocabulary, check_draft, read_vocabulary
from outrider_agent.models.gguf.header import Metadata, merge_parts, read_header_and_metadata
from outrider_agent.models.gguf.lora import check_lora
from outrider_agent.models.sources import hub, ollama, ollama_layouts, ollama_registry, remote
from outrider_agent.models.sources.parsing import RepositorySource, is_url, parse_repository
from outrider_agent.models.sources.web import NotFoundError, Web, open_web, parse_url
from outrider_agent.models.storage.components import ROLES, Role
from outrider_agent.models.storage.local_files import LocalFiles, read_local_header
from outrider_agent.models.storage.manifest import check_manifest, remote_file
from outrider_protos.errors import OutriderError
from outrider_protos.ollama_names import PREFIX, REGISTRY_PREFIX
from outrider_protos.v1 import model_pb2 as pb

_NO_COMPONENT = "none"
_PROJECTOR_ARCHITECTURE = "clip"
_DRAFT_HEADS = ("dflash", "eagle3", "gemma4-assistant")


@dataclass
class _Found:
    manifest: pb.Manifest
    # The header that a conversion's result will have.
    predicted: pb.ModelHeader | None = None
    # Only of a model that is made of Ollama's blobs.
    recipe: pb.Recipe | None = None


@dataclass
class _Part:
    header: pb.ModelHeader
    # A local file, or the first bytes of a remote one.
    content: Path | bytes

    def metadata(self, file: pb.ModelFile) -> Metadata:
        with self._open() as stream:
            return read_header_and_metadata(stream, file.size, file.name)[1]

    def vocabulary(self, file: pb.ModelFile) -> Vocabulary:
        with self._open() as stream:
            return read_vocabulary(stream, file.size, file.name)

    def _open(self) -> BinaryIO:
        content = self.content
        return content.open("rb") if isinstance(content, Path) else io.BytesIO(content)


async def inspect_source(
    source: str, components: Mapping[str, str | Sequence[str]], local: LocalFiles
) -> pb.Inspection:
    found = await _find(source.strip(), local)
    manifest = found.manifest
    for value, role in ROLES.items():
        if given := components.get(role.name):
            sources = [given] if isinstance(given, str) else given
            await _set_components(manifest, value, sources, local)
    check_manifest(manifest)
    if found.predicted is not None:
        return pb.Inspection(manifest=manifest, header=found.predicted)
    parts = [await _read(manifest, file, local) for file in manifest.files]
    if found.recipe is not None:
        for file, part in zip(manifest.files, parts, strict=True):
            await asyncio.to_thread(ollama_layouts.check_blob, source, file, part.content)
    header = _merged(manifest, [part.header for part in parts])
    if header.adapters:
        await asyncio.to_thread(_check_adapters, manifest, parts)
    if header.HasField("draft"):
        await asyncio.to_thread(_check_draft, manifest, parts)
    if header.architecture not in dry_run.WELL_KNOWN:
        manifest.architecture = header.architecture
        header.values.extend(await _dry_run(manifest, parts))
    return pb.Inspection(manifest=manifest, header=header, recipe=found.recipe)


async def _find(source: str, local: LocalFiles, role: Role | None = None) -> _Found:
    """Find a model's files. With a role, a repository stands for its file of that role."""
    if source.startswith(PREFIX):
        return await _in_ollama(source, local, role)
    repository = parse_repository(source)
    if is_url(source) and not repository:
        url = parse_url(source)
        async with open_web() as web:
            if page := hub.repository_at(url):
                return await _on_hub(web, page, role)
            return _Found(await remote.resolve(web, url))
    if repository is None or await asyncio.to_thread(local.has, source):
        return _Found(await asyncio.to_thread(local.resolve, source))
    try:
        async with open_web() as web:
            return await _on_hub(web, repository, role)
    except NotFoundError as error:
        if not source.endswith(".gguf"):
            raise
        raise OutriderError(f"{error} No --models-dir holds {source} either.") from None


async def _in_ollama(source: str, local: LocalFiles, role: Role | None) -> _Found:
    if not source.startswith(REGISTRY_PREFIX):
        try:
            model = await asyncio.to_thread(ollama.OllamaModel.find, source, local.caches.ollama)
            recipe = await asyncio.to_thread(model.recipe)
            return _Found(pb.Manifest(files=model.files()), recipe=recipe)
        except ollama.NotInOllamaError:
            if role is None:
                raise  # the proxy turns to the registry once no other host has it either
    name = ollama.name_in(source)
    if name.is_on_hugging_face:
        return await _find(str(name), local, role)
    async with open_web() as web:
        manifest, recipe = await ollama_registry.resolve(web, name)
    return _Found(manifest, recipe=recipe)


async def _on_hub(web: Web, source: RepositorySource, role: Role | None) -> _Found:
    if role:
        return _Found(await role.find_on_hub(web, source))
    return _Found(*await hub.resolve(web, source))


async def _set_components(
    manifest: pb.Manifest, role: pb.FileRole.ValueType, sources: Sequence[str], local: LocalFiles
) -> None:
    """A projector replaces the model's own. Adapters join its own, unless "none" is among them."""
    if role != pb.FILE_ROLE_ADAPTER or _NO_COMPONENT in sources:
        for own in [file for file in manifest.files if file.role == role]:
            manifest.files.remove(own)
    name = ROLES[role].name
    for source in (each.strip() for each in sources if each != _NO_COMPONENT):
        if manifest.convert_to:
            raise OutriderError(
                f"A model that Outrider converts takes no {name}. Use a GGUF of its weights."
            )
        try:
            other = (await _find(source, local, ROLES[role])).manifest
        except OutriderError as error:
            raise OutriderError(f"--{name}: {error}") from None
        for file in [each for each in other.files if each.role == role] or other.files[:1]:
            file.role = role
            _add_component(manifest, file)
        manifest.revision = manifest.revision or other.revision


def _add_component(manifest: pb.Manifest, file: pb.ModelFile) -> None:
    role = ROLES[file.role]
    by_name = {each.name: each for each in manifest.files}
    is_repeated = any((e.location, e.role) == (file.location, file.role) for e in manifest.files)
    while is_url(file.location) and file.name in by_name and not is_repeated:
        file.name = f"{role.file_word}-{file.name}"
    if file.name in by_name and by_name[file.name].role == pb.FILE_ROLE_WEIGHTS:
        raise OutriderError(
            f"--{role.name} names {file.name}, like the weights. Give a {role.file_word} file."
        )
    if file.name in by_name:
        raise OutriderError(
            f"The model has a file named {file.name} already. Give each file once, and rename "
            "one if they differ."
        )
    manifest.files.append(file)


async def _read(manifest: pb.Manifest, file: pb.ModelFile, local: LocalFiles) -> _Part:
    if url := remote_file(manifest, file).url:
        async with open_web() as web:
            return _Part(*await remote.read_remote_header(web, url, file))
    parts = await asyncio.to_thread(local.locate, file.location)
    path = parts[0].with_name(file.name)
    return _Part(await asyncio.to_thread(read_local_header, path), path)


async def _dry_run(manifest: pb.Manifest, parts: Sequence[_Part]) -> list[pb.HeaderValue]:
    """Ask the engine for its buffer sizes. A sparse file stands in for each remote one."""
    if isinstance(parts[0].content, Path):
        return await dry_run.buffer_sizes(parts[0].content)

    def write(directory: Path) -> None:
        for file, part in zip(manifest.files, parts, strict=True):
            if isinstance(part.content, bytes):
                (directory / file.name).write_bytes(part.content)
                os.truncate(directory / file.name, file.size)

    with suppress(OSError), tempfile.TemporaryDirectory() as directory:
        await asyncio.to_thread(write, Path(directory))
        return await dry_run.buffer_sizes(Path(directory) / manifest.files[0].name)
    return []


def _merged(manifest: pb.Manifest, headers: Sequence[pb.ModelHeader]) -> pb.ModelHeader:
    by_file = list(zip(manifest.files, headers, strict=True))
    header = merge_parts([part for file, part in by_file if file.role == pb.FILE_ROLE_WEIGHTS])
    if header.architecture == _PROJECTOR_ARCHITECTURE:
        raise OutriderError(
            f"{manifest.files[0].name} is a projector, not a model. Name the model's weights."
        )
    if any(name.endswith(".lora_a") for name in header.tensors):
        raise OutriderError(
            f"{manifest.files[0].name} is a LoRA adapter, not a model. Name the model's weights, "
            "and give this file to --adapter."
        )
    if header.architecture in _DRAFT_HEADS:
        raise OutriderError(
            f"{manifest.files[0].name} is a draft head, which only guesses tokens for another "
            "model. Name that model's weights."
        )
    for file, part in by_file:
        if file.role == pb.FILE_ROLE_ADAPTER:
            header.adapters.add(architecture=part.architecture, tensors=part.tensors)
        elif file.role == pb.FILE_ROLE_PROJECTOR:
            if part.architecture != _PROJECTOR_ARCHITECTURE:
                raise OutriderError(
                    f"{file.name} is not a projector. Give --projector the model's mmproj file, "
                    "or `none`."
                )
            header.projector.CopyFrom(part)
        elif file.role == pb.FILE_ROLE_DRAFT:
            header.draft.CopyFrom(part)
            header.draft.chat_template = header.draft.tool_use_template = ""
    return header


def _check_draft(manifest: pb.Manifest, parts: Sequence[_Part]) -> None:
    """Refuse now a draft that the engine would fail on, or run without. Blocks."""
    pairs = zip(manifest.files, parts, strict=True)
    file, part = next(each for each in pairs if each[0].role == pb.FILE_ROLE_DRAFT)
    draft = part.vocabulary(file)
    if draft.metadata.integer("split.count", 1) > 1:
        raise OutriderError(f"The draft {file.name} is split into parts. Use one whole file.")
    if not draft.tokens or part.header.architecture in _DRAFT_HEADS:
        raise OutriderError(
            f"{file.name} is not a whole language model. Give --draft a smaller model of the same "
            "family, or `ngram`."
        )
    check_draft(file.name, draft, parts[0].vocabulary(manifest.files[0]))


def _check_adapters(manifest: pb.Manifest, parts: Sequence[_Part]) -> None:
    """Refuse now what would fail the load. Blocks."""
    read = [(f, part.metadata(f)) for f, part in zip(manifest.files, parts, strict=True)]
    weights = [each for file, each in read if file.role == pb.FILE_ROLE_WEIGHTS]
    shapes = {name: shape for each in weights for name, shape in each.shapes.items()}
    for file, each in read:
        if file.role == pb.FILE_ROLE_ADAPTER:
            check_lora(file.name, each, weights[0].architecture, shapes)
