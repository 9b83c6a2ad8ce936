"""One engine process: its output, its signs of life, and its end."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import time
from collections import deque
from pathlib import Path

import psutil

from outrider_agent.engines.engine import Command
from outrider_agent.engines.llama_cpp.load_log import LoadLog
from outrider_agent.engines.llama_cpp.output import EngineOutput
from outrider_agent.engines.masking import mask
from outrider_agent.tether import tethered
from outrider_protos.runtime import wait_for_event

_LONGEST_LINE = 2000
_LAST_LINES, _LAST_LINE_LENGTH = 3, 300
_EXIT_SECONDS = 0.3
_TERM_SECONDS = 1.0
# Unpinning tens of gigabytes takes a driver a while.
_KILL_SECONDS = 20.0
_RUNTIME_LIBRARY = re.compile(r"/(lib(?:cudart|cublas|amdhip64|rocblas|vulkan)\.so[.\d]*)$", re.M)


class EngineProcess(asyncio.SubprocessProtocol):
    _transport: asyncio.SubprocessTransport

    def __init__(self, secrets: tuple[str, ...] = ()) -> None:
        self.log = LoadLog()
        self.output = EngineOutput()
        self.ended_at: float | None = None
        self._secrets = secrets
        self._was_stopped = False
        # By its log. Not every engine says so.
        self.has_loaded = asyncio.Event()
        self.exited = asyncio.Event()
        self._silent = asyncio.Event()
        self._line = b""
        self._last_lines = deque[str](maxlen=_LAST_LINES)
        self._output_bytes = 0
        self._answers = 0

    @classmethod
    async def start(cls, command: Command) -> "EngineProcess":
        transport, process = await asyncio.get_running_loop().subprocess_exec(
            lambda: cls(command.secrets),
            *tethered(command.argv),
            env=command.environment,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.STDOUT,
            # Ctrl-C is for the agent, which then stops its engines in good order.
            start_new_session=True,
        )
        process._transport = transport
        return process

    @property
    def pid(self) -> int:
        return self._transport.get_pid()

    @property
    def is_ending(self) -> bool:
        return self._was_stopped or self.exited.is_set()

    def pipe_data_received(self, fd: int, data: bytes) -> None:
        self._output_bytes += len(data)
        *lines, rest = (self._line + data).split(b"\n")
        self._line = rest[:_LONGEST_LINE]
        for line in lines:
            if text := mask(line[:_LONGEST_LINE].decode(errors="replace"), self._secrets).strip():
                # Later lines may quote a request, and that may hold another engine's log.
                if not self.output.is_serving:
                    self._last_lines.append(text[:_LAST_LINE_LENGTH])
                    self.log.feed(text)
                    if self.log.has_loaded:
                        self.has_loaded.set()
                self.output.feed(text)

    def pipe_connection_lost(self, fd: int, exc: Exception | None) -> None:
        self.pipe_data_received(fd, b"\n")
        self._silent.set()
        if not self._was_stopped:
            self.output.died()
        self.output.requests.forget()

    def process_exited(self) -> None:
        self.ended_at = time.time()
        self.exited.set()

    def family(self) -> list[int]:
        """Its id and its descendants'. The engine may be a script that starts the real one."""
        with contextlib.suppress(psutil.Error):
            return [self.pid, *(each.pid for each in psutil.Process(self.pid).children(True))]
        return [self.pid]

    def note_answer(self) -> None:
        """Counts a probe's answer, or a part of one, as progress of the load."""
        self._answers += 1

    def load_progress(self) -> tuple[int, ...]:
        """Figures that change while a load gets anywhere. Not CPU time: a stuck driver spins."""
        progress = [self._output_bytes, self._answers]
        for pid in self.family():
            with contextlib.suppress(psutil.Error):
                process = psutil.Process(pid)
                progress.append(process.memory_info().rss >> 22)
                if psutil.LINUX:
                    # Mapped weights are read without a call, and may only replace other pages.
                    reads = process.io_counters()
                    progress += reads.read_chars >> 22, reads.read_bytes >> 20
        return tuple(progress)

    def cpu_seconds(self) -> float:
        with contextlib.suppress(psutil.Error):
            return float(sum(psutil.Process(self.pid).cpu_times()[:2]))
        return 0

    def waited_seconds(self) -> float:
        """How long its threads have been ready to run, with no core free. Only Linux tells."""
        with contextlib.suppress(OSError, ValueError, IndexError):
            threads = Path(f"/proc/{self.pid}/task").glob("*/schedstat")
            return sum(int(each.read_text().split()[1]) for each in threads) / 1e9
        return 0

    def runtime(self) -> str:
        """The GPU runtime that it really loaded, which need not be the system's."""
        with contextlib.suppress(OSError):
            mapped = Path(f"/proc/{self.pid}/maps").read_text(errors="replace")
            return ", ".join(sorted(set(_RUNTIME_LIBRARY.findall(mapped))))
        return ""

    async def last_words(self) -> str:
        """Why it failed to load."""
        await wait_for_event(self._silent, 1)
        return self.log.cause or " | ".join(self._last_lines) or "no output"

    async def crash_cause(self) -> str | None:
        """Its last output since it began to serve, free of requests' text. None if it lives."""
        if not await wait_for_event(self.exited, _EXIT_SECONDS):
            return None
        await wait_for_event(self._silent, _EXIT_SECONDS)
        return self.output.cause

    async def was_killed(self) -> bool:
        """Whether somebody else ended it. This waits a moment, as its sockets close first."""
        await wait_for_event(self.exited, _EXIT_SECONDS)
        return self._transport.get_returncode() in (-signal.SIGKILL, -signal.SIGTERM)

    def describe_exit(self) -> str:
        code = self._transport.get_returncode() or 0
        return f"was killed by signal {-code}" if code < 0 else f"exited with status {code}"

    async def stop(self) -> bool:
        """Ends it. False if it outlives SIGKILL, as one that is stuck in a driver does."""
        self._was_stopped |= not self.exited.is_set()
        for sent, seconds in ((signal.SIGTERM, _TERM_SECONDS), (signal.SIGKILL, _KILL_SECONDS)):
            # Once it has been reaped and its group is gone, the number may be someone else's.
            if not (self.exited.is_set() and self._silent.is_set()):
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, sent)
                await wait_for_event(self.exited, seconds)
        if self.exited.is_set():
            self._transport.close()
        return self.exited.is_set()
