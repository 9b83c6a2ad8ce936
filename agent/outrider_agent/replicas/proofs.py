"""Remembers, across restarts, the places where a model has passed all the checks of a load."""

import asyncio
import contextlib
import hashlib
import os
import platform
import re
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
import structlog

from outrider_agent.inventory import Build, Inventory
from outrider_agent.models.storage.components import LocalModel
from outrider_agent.replicas.health.prober import Findings
from outrider_protos.errors import OutriderError
from outrider_protos.runtime import write_private
from outrider_protos.v1 import replica_pb2 as pb

_MOST_PROOFS = 512
_VALID_SECONDS = 30 * 86400
_MAPPED_CODE = re.compile(rb"^\S+ ..x. \S+ \S+ \S+ +(/.*)$", re.MULTILINE)

log = structlog.get_logger()


class Proof(msgspec.Struct, frozen=True):
    # It holds only for a load with the same fingerprint.
    fingerprint: str
    findings: Findings
    measured_mib: dict[str, int]
    time: float


class Proofs:
    """By place. Losing the file costs only one fully checked load in each."""

    def __init__(self, data_dir: Path) -> None:
        self._path = data_dir / "proofs.json"
        self._proofs: dict[str, Proof] = {}
        self._writing = asyncio.Lock()
        with contextlib.suppress(OSError, ValueError):
            self._proofs = msgspec.json.decode(self._path.read_bytes(), type=dict[str, Proof])

    def find(self, place: str) -> Proof | None:
        proof = self._proofs.get(place)
        return proof if proof and 0 <= time.time() - proof.time < _VALID_SECONDS else None

    async def keep(self, place: str, proof: Proof) -> None:
        self._proofs.pop(place, None)
        self._proofs = dict([*self._proofs.items(), (place, proof)][-_MOST_PROOFS:])
        await asyncio.shield(self._write())

    async def forget(self, place: str) -> None:
        if self._proofs.pop(place, None):
            await asyncio.shield(self._write())

    async def _write(self) -> None:
        async with self._writing:
            try:
                content = msgspec.json.encode(self._proofs)
                await asyncio.to_thread(write_private, self._path, content)
            except OutriderError as error:
                log.warning("the next start will repeat its checks", reason=str(error))
                # It may hold a proof that has just been forgotten.
                with contextlib.suppress(OSError):
                    self._path.unlink()


def place_of(spec: pb.ReplicaSpec, build: Build) -> str:
    """Names a model with its settings, on these devices and this version of a build."""
    layout = spec.layout
    return _digest(
        *(spec.model_digest, spec.config.SerializeToString(deterministic=True)),
        *(build.id, build.engine.path, build.engine.version),
        # Without the planned sizes, which the proxy corrects after the first load.
        [(share.device, share.layers) for share in layout.shares],
        *(layout.cpu_layers, layout.cpu_expert_layers),
    )


async def fingerprint(
    layout: pb.Layout, model: LocalModel, inventory: Inventory, pids: Iterable[int]
) -> str:
    """Changes with whatever else a proof rests on. `pids` are of the engine, once it is up.

    The code that the engine has mapped shows a new library or driver that no version names.
    """
    settings, reading = inventory.settings, inventory.reading()
    ours = {share.device for share in layout.shares}
    files = [inventory.builds[layout.build].engine.path, *(each.path for each in model.files)]
    return _digest(
        model.checksums,
        await asyncio.to_thread(lambda: _versions([*files, *_mapped_code(pids)])),
        [(d.id, d.uuid, d.name, d.driver_version) for d in reading.devices if d.id in ours],
        *(platform.release(), reading.cpu_name, inventory.threads),
        *(settings.engine_arguments, sorted(settings.engine_environment.items())),
    )


def _mapped_code(pids: Iterable[int]) -> list[Path]:
    """The programs and libraries of these processes. Only Linux tells."""
    found = set[bytes]()
    for pid in pids:
        with contextlib.suppress(OSError):
            found.update(_MAPPED_CODE.findall(Path(f"/proc/{pid}/maps").read_bytes()))
    return [Path(os.fsdecode(each)) for each in sorted(found)]


def _versions(paths: Iterable[Path]) -> list[tuple[Path, int, int]]:
    versions = []
    for path in paths:
        with contextlib.suppress(OSError):
            status = path.stat()
            versions.append((path, status.st_size, status.st_mtime_ns))
    return versions


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()
