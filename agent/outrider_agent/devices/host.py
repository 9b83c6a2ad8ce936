"""The host's CPU, RAM and disk."""

import contextlib
import functools
import math
import os
import platform
import shutil
import subprocess
from pathlib import Path

import psutil

from outrider_agent.devices import sysfs
from outrider_agent.devices.sysfs import MIB
from outrider_protos.v1.host_pb2 import HostReading

_CGROUP = Path("/sys/fs/cgroup")


def read_host(disk: Path, metal_mib: int = 0) -> HostReading:
    """Read the CPU, RAM and disk. `metal_mib` is the working set that Metal may have."""
    total, free = _memory(metal_mib * MIB)
    reading = HostReading(
        cpu_name=_cpu_name(),
        cpu_percent=psutil.cpu_percent(),
        ram_total_mib=total // MIB,
        ram_free_mib=free // MIB,
    )
    with contextlib.suppress(OSError):
        reading.disk_free_mib = shutil.disk_usage(disk).free // MIB
    return reading


def free_ram_bytes() -> int:
    return _memory(0)[1]


def boot_id() -> str:
    return sysfs.text(sysfs.system_path("proc/sys/kernel/random/boot_id"))


def default_threads() -> int:
    """One per performance core that we may use.

    llama.cpp's threads spin and work in step, so more threads, or one slow one, slow them all.
    """
    fast = _apple_performance_cores() if psutil.MACOS else _linux_performance_cores()
    return min(fast or psutil.cpu_count(logical=False) or os.cpu_count() or 1, usable_cpus())


def _apple_performance_cores() -> int:
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        argv = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
        return int(subprocess.check_output(argv, stderr=subprocess.DEVNULL, timeout=5))
    return 0


def _linux_performance_cores() -> int:
    allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set[int]()
    # Only Intel's hybrid processors have this list.
    fast = _cpu_list(sysfs.text(sysfs.system_path("sys/devices/cpu_core/cpus")))
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings"
    cores = {
        sysfs.text(sysfs.system_path(topology.format(cpu))) for cpu in fast & allowed or allowed
    }
    return len(cores - {""})


def _cpu_list(text: str) -> set[int]:
    """Parse the kernel's form of a list of CPUs, such as "0-3,8"."""
    spans = (each.split("-") for each in text.split(",") if each)
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}


def usable_cpus() -> int:
    limits = [os.cpu_count() or 1]
    if hasattr(os, "sched_getaffinity"):
        limits.append(len(os.sched_getaffinity(0)))
    with contextlib.suppress(OSError, ValueError):
        quota, period = (_CGROUP / "cpu.max").read_text().split()
        limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _memory(metal_bytes: int) -> tuple[int, int]:
    """Total and free bytes, within a container's limit if there is one."""
    memory = psutil.virtual_memory()
    if metal_bytes:
        # macOS calls little available, but compresses or pages out all that is not wired.
        unwired = memory.total - getattr(memory, "wired", 0)
        return memory.total, max(memory.available, min(metal_bytes, unwired))
    with contextlib.suppress(OSError, ValueError, KeyError):
        limit = int((_CGROUP / "memory.max").read_text())
        stats = dict(line.split() for line in (_CGROUP / "memory.stat").read_text().splitlines())
        return min(memory.total, limit), max(0, min(memory.available, limit - int(stats["anon"])))
    return memory.total, memory.available


@functools.cache
def _cpu_name() -> str:
    for line in sysfs.text(Path("/proc/cpuinfo")).splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()
