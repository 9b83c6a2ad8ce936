"""The two places for an engine's saved state. Neither has a name, so both end with the agent."""

import fcntl
import os
import sys
import tempfile
from pathlib import Path

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

_BLOCK_BYTES, _TAG_BYTES, _NONCE_BYTES = 1024 * 1024, 16, 12


class MemoryFile:
    """State in clear, as an engine writes and reads it."""

    def __init__(self) -> None:
        if sys.platform != "linux":
            raise OSError("This system has no files in memory.")
        self._descriptor = os.memfd_create("outrider-prompt", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)

    @property
    def path(self) -> Path:
        # Not getpid(), which in a namespace may be another process's number in /proc.
        return Path("/proc/self/fd").resolve() / str(self._descriptor)

    def read(self, offset: int, count: int) -> bytes:
        return os.pread(self._descriptor, count, offset)

    def append(self, data: bytes) -> None:
        os.write(self._descriptor, data)

    def seal(self) -> int:
        """Have the kernel refuse any further change, and return the size."""
        if sys.platform == "linux":
            seals = fcntl.F_SEAL_WRITE | fcntl.F_SEAL_GROW | fcntl.F_SEAL_SHRINK
            fcntl.fcntl(self._descriptor, fcntl.F_ADD_SEALS, seals)
        return os.fstat(self._descriptor).st_size

    def close(self) -> None:
        os.close(self._descriptor)


class EncryptedFile:
    """A copy on disk, in blocks of AES-GCM. Its key is its own, and lives only in this object.

    A block's nonce is its offset, so no block can be changed, moved or left out unnoticed.
    """

    def __init__(self, directory: Path, source: MemoryFile, size: int) -> None:
        self._cipher = AESGCM(AESGCM.generate_key(256))
        self._offsets = range(0, size, _BLOCK_BYTES)
        self._file = tempfile.TemporaryFile(dir=directory, buffering=0)  # noqa: SIM115
        try:
            for offset in self._offsets:
                block = source.read(offset, _BLOCK_BYTES)
                self._file.write(self._cipher.encrypt(offset.to_bytes(_NONCE_BYTES), block, None))
        except OSError:
            self.close()
            raise

    def decrypt_into(self, target: MemoryFile) -> None:
        self._file.seek(0)
        try:
            for offset in self._offsets:
                block = self._file.read(_BLOCK_BYTES + _TAG_BYTES)
                target.append(self._cipher.decrypt(offset.to_bytes(_NONCE_BYTES), block, None))
        except InvalidTag:
            raise OSError("It was damaged on the disk.") from None

    def close(self) -> None:
        self._file.close()
