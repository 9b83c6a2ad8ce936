"""The roles that a model's files can have beside its weights, and a model's files on this host."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from outrider_agent.models.sources import hub
from outrider_agent.models.sources.parsing import RepositorySource
from outrider_agent.models.sources.web import Web
from outrider_protos.v1 import model_pb2 as pb


class Role(NamedTuple):
    # Names the role's option, and its field in InspectRequest.
    name: str
    # The word by which such files are known, as in "mmproj-F16.gguf".
    file_word: str
    find_on_hub: Callable[[Web, RepositorySource], Awaitable[pb.Manifest]]


ROLES = {
    pb.FILE_ROLE_PROJECTOR: Role("projector", "mmproj", hub.resolve_projector),
    pb.FILE_ROLE_ADAPTER: Role("adapter", "lora", hub.resolve_adapter),
    pb.FILE_ROLE_DRAFT: Role("draft", "draft", hub.resolve_draft),
}


class LocalFile(NamedTuple):
    path: Path
    role: pb.FileRole.ValueType = pb.FILE_ROLE_WEIGHTS


@dataclass(frozen=True)
class LocalModel:
    # The parts of the weights in order, and then the components.
    files: tuple[LocalFile, ...]
    # One for each file of the manifest. For a converted model those are the inputs.
    checksums: tuple[str, ...] = ()

    @property
    def weights(self) -> Path:
        """The first part. The engine finds the others beside it, by their names."""
        return self.files[0].path

    @property
    def components(self) -> dict[pb.FileRole.ValueType, Path]:
        """The files of the roles that a model has at most one of."""
        several = (pb.FILE_ROLE_WEIGHTS, pb.FILE_ROLE_ADAPTER)
        return {role: path for path, role in self.files if role not in several}

    @property
    def adapters(self) -> tuple[Path, ...]:
        return tuple(path for path, role in self.files if role == pb.FILE_ROLE_ADAPTER)
