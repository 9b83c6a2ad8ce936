"""The host's CPU, RAM and disk."""

import contextlib
import functools
import math
import os
import platform
import shutil
from pathlib import Path

import psutil

from outrider_protos.v1.host_pb2 import HostReading

_MIB = 1024 * 1024
_CGROUP = Path("/sys/fs/cgroup")


def read_host(disk: Path) -> HostReading:
    total, free = _memory()
    reading = HostReading(
        cpu_name=_cpu_name(),
        cpu_percent=psutil.cpu_percent(),
        ram_total_mib=total // _MIB,
        ram_free_mib=free // _MIB,
    )
    with contextlib.suppress(OSError):
        reading.disk_free_mib = shutil.disk_usage(disk).free // _MIB
    return reading


def boot_id() -> str:
    root = os.environ.get("OUTRIDER_SYSTEM_ROOT") or "/"
    with contextlib.suppress(OSError):
        return Path(root, "proc/sys/kernel/random/boot_id").read_text().strip()
    return ""


def default_threads() -> int:
    """One per core that we may use: llama.cpp's threads spin, so more is much slower."""
    return min(psutil.cpu_count(logical=False) or os.cpu_count() or 1, usable_cpus())


def usable_cpus() -> int:
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _memory() -> tuple[int, int]:
    """Total and free bytes, within a container's limit if there is one."""
    memory = psutil.virtual_memory()
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        stats = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(memory.total, limit), max(0, min(memory.available, limit - int(stats["anon"])))
    return memory.total, memory.available


@functools.cache
def _cpu_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
