"""Notices when a loaded model's files change on disk.

An engine maps its files into memory. Writing to one changes its weights at once, and truncating one
kills it. A file that is renamed over the old one does neither: the engine keeps the old.
"""

import asyncio
import contextlib
import os
import re
from pathlib import Path

import psutil
import structlog
from msgspec import Struct

from outrider_agent.models.storage.checksum import hash_file
from outrider_agent.models.storage.components import LocalModel
from outrider_agent.replicas.failure import ReplicaError
from outrider_protos.runtime import wait_for_event
from outrider_protos.v1 import replica_pb2 as pb

_LOOK_SECONDS = 1.0
# Looking at a file on one of these can block, so only a thread does it.
_NETWORK_FILE_SYSTEM = re.compile(r"nfs|cifs|smb|9p|ceph|lustre|afs|virtiofs|(mac)?fuse(?!blk)")
_REMEDY = "Restore the file, or run `outrider model update NAME` to accept the new one."

log = structlog.get_logger()


class _Version(Struct, frozen=True):
    inode: int
    size: int
    modified_ns: int


class FileWatch:
    def __init__(self, model: LocalModel) -> None:
        """Notes the files' versions, which may block."""
        paths = [each.path for each in model.files]
        # Set once the engine has opened the files. Until then a replaced one is a failure too.
        self.is_loaded = False
        # For each file that has been replaced by another, a sentence that says so.
        self.notices: dict[Path, str] = {}
        self._checksums = model.checksums
        self._loaded = {path: _version(path) for path in paths}
        self._names = {path: str(path.resolve() if path.is_symlink() else path) for path in paths}
        self._is_local = not any(map(_is_on_network, paths))
        # As text, which is quicker to look up than a `Path`.
        self._watched = [(str(path), self._loaded[path]) for path in paths if self._is_local]
        self._failure = ""
        self._has_failed = asyncio.Event()

    def damage(self) -> str:
        """Which file has been written to, if any. Quick enough to ask before each token.

        The kernel sets a file's time before it changes its bytes, so no wrong token precedes this.
        """
        for name, loaded in self._watched:
            if _version(name) != loaded:
                self._judge(self._look())
                break
        return self._failure

    async def failure(self) -> ReplicaError | None:
        """The damage that a fresh look finds, on any file system."""
        if not self._is_local:
            with contextlib.suppress(TimeoutError):
                self._judge(await asyncio.wait_for(asyncio.to_thread(self._look), _LOOK_SECONDS))
        return ReplicaError(pb.FAILURE_KIND_FILES, self._failure) if self.damage() else None

    async def run(self) -> None:
        """Raises when a file has been written to."""
        compared, before = dict(self._loaded), self._loaded
        while not await wait_for_event(self._has_failed, _LOOK_SECONDS):
            latest = self._look() if self._is_local else await asyncio.to_thread(self._look)
            self._judge(latest)
            for path, version in latest.items() if not self._failure else ():
                # One that is still being written is left until it holds still.
                if version and version == before[path] and version != compared[path]:
                    compared[path] = version
                    await self._compare(path, version)
            before = latest
        raise ReplicaError(pb.FAILURE_KIND_FILES, self._failure)

    def _look(self) -> dict[Path, _Version | None]:
        return {path: _version(path) for path in self._loaded}

    def _judge(self, latest: dict[Path, _Version | None]) -> None:
        for path, version in latest.items():
            loaded = self._loaded[path]
            if version == loaded or version is None or loaded is None or self._failure:
                continue
            if version.inode == loaded.inode or not self.is_loaded:
                self._failure = f"{self._names[path]} has changed while it was loaded. {_REMEDY}"
                self._has_failed.set()

    async def _compare(self, path: Path, version: _Version) -> None:
        """Gives notice of a replaced file, unless it has the same contents."""
        loaded, is_same = self._loaded[path], False
        if loaded and loaded.size == version.size:
            with contextlib.suppress(OSError):
                digest = await hash_file(path, version.size, lambda *_: None)
                is_same = digest.hexdigest() in self._checksums
        if is_same:
            self.notices.pop(path, None)
        else:
            self.notices[path] = (
                f"{self._names[path]} has changed: another file has replaced it. The running "
                f"engine still serves the old one, but no new engine can start. {_REMEDY}"
            )
            log.warning("a loaded model's file was replaced", file=self._names[path])


def _version(path: Path | str) -> _Version | None:
    try:
        status = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return _Version(status.st_ino, status.st_size, status.st_mtime_ns)


def _is_on_network(path: Path) -> bool:
    real = path.resolve()
    mounts = [each for each in psutil.disk_partitions(True) if real.is_relative_to(each.mountpoint)]
    nearest = max(reversed(mounts), key=lambda each: len(each.mountpoint), default=None)
    return bool(nearest and _NETWORK_FILE_SYSTEM.match(nearest.fstype))
