"""The makers' GPU wheels and the cards that each drives. None has run on a real card yet.

Indexes and architectures are from the makers' READMEs and build workflows. Drivers for machine
code are from NVIDIA's table of minor version compatibility, except that 550 for cu128 is inferred:
from CUDA 12.8 llama.cpp compresses its kernels in a way that driver 535 could not load
(canonical/inference-snaps#255). PTX is taken to need a driver as new as the toolkit; those branch
numbers were not checked against NVIDIA's release notes.
"""

import platform
import re
from collections.abc import Sequence
from dataclasses import dataclass

from outrider_protos.v1.host_pb2 import Device

_INDEXES = {
    "xllamacpp": "https://xorbitsai.github.io/xllamacpp/whl",
    "llama-cpp-python": "https://abetlen.github.io/llama-cpp-python/whl",
}
# The oldest that the workers are written for.
_VERSIONS = {"xllamacpp": "2026.10.11549", "llama-cpp-python": "0.3.38"}


@dataclass(frozen=True)
class Wheel:
    """A wheel to install. This base is a Vulkan one: only a driver can tell what it drives."""

    kind: str
    flavour: str

    def __str__(self) -> str:
        return f"{self.kind} ({self.flavour})"

    @property
    def index_url(self) -> str:
        return f"{_INDEXES[self.kind]}/{self.flavour}"

    @property
    def requirement(self) -> str:
        return f"{self.kind}>={_VERSIONS[self.kind]}"

    def drives(self, card: Device) -> bool:
        return True


@dataclass(frozen=True)
class CudaWheel(Wheel):
    """A CUDA wheel. Each form of its kernels has its own oldest driver, and PTX the newest."""

    toolkit: str
    machine_code: tuple[int, ...]
    driver: int
    oldest_ptx: int | None = None
    ptx_driver: int | None = None
    # Cards that would run its PTX while llama.cpp takes them to run its machine code.
    unfit: tuple[int, ...] = ()

    def drives(self, card: Device) -> bool:
        least = self.least_driver(generation(card))
        return least is not None and (_number(card.driver_version) or 0) >= least

    def least_driver(self, sm: int) -> int | None:
        if sm in self.unfit:
            return None
        # Machine code runs on later cards of its family, except Blackwell's "a" variants.
        if any(
            sm == built or (built // 10 == sm // 10 and built < sm < 100)
            for built in self.machine_code
        ):
            return self.driver
        return self.ptx_driver if self.oldest_ptx and sm >= self.oldest_ptx else None


@dataclass(frozen=True)
class RocmWheel(Wheel):
    rocm_major: int
    targets: tuple[str, ...]

    def drives(self, card: Device) -> bool:
        return card.architecture in self.targets


def _gfx(numbers: str) -> tuple[str, ...]:
    return tuple(f"gfx{number}" for number in numbers.split())


# Each list has the preferred wheel first. llama-cpp-python serves one request at a time.
CUDA = (
    # CUDA 12 starts at driver 525, but from 12.8 llama.cpp compresses its kernels in a newer way.
    CudaWheel("xllamacpp", "cu128", "12.8", (86, 89, 120), 550, 50, 570, unfit=(121,)),
    # CUDA 13.2 miscompiles IQ1_S, IQ2_S and IQ3_S: ggml-org/llama.cpp#28581.
    CudaWheel("xllamacpp", "cu132", "13.2", (75, 86, 89, 120, 121), 580, 80, 595),
    CudaWheel("llama-cpp-python", "cu124", "12.4", (60, 61, 70, 75, 80, 86, 89, 90), 525, 90, 550),
    CudaWheel("llama-cpp-python", "cu118", "11.8", (60, 61, 70, 75, 80, 86, 89), 450),
)
_RDNA_2_AND_3 = _gfx("1030 1031 1032 1100 1101 1102")
ROCM = (
    RocmWheel("xllamacpp", "rocm-7.2.4", 7, _RDNA_2_AND_3 + _gfx("950 1150 1151 1200 1201")),
    RocmWheel("xllamacpp", "rocm-6.4.1", 6, _RDNA_2_AND_3),
    RocmWheel(
        "llama-cpp-python", "rocm72", 7, _gfx("908 90a 942 1030 1100 1101 1102 1150 1151 1200 1201")
    ),
)
VULKAN = Wheel("xllamacpp", "vulkan")


def best(backend: str, cards: Sequence[Device], rocm_major: int | None = None) -> Wheel | None:
    """The wheel that drives the most of these cards, if any drives one."""
    offered: dict[str, Sequence[Wheel]] = {
        "cuda": CUDA,
        "rocm": [wheel for wheel in ROCM if rocm_major in (None, wheel.rocm_major)],
        "vulkan": [VULKAN],
    }
    fitting = [
        wheel
        for wheel in offered[backend]
        if any(map(wheel.drives, cards))
        and (wheel.kind == "xllamacpp" or platform.machine() == "x86_64")
    ]
    return max(fitting, key=lambda wheel: sum(map(wheel.drives, cards)), default=None)


def for_unknown_cards(rocm_major: int) -> Wheel | None:
    return next((wheel for wheel in ROCM if wheel.rocm_major == rocm_major), None)


def driver_for(card: Device) -> int | None:
    """The oldest NVIDIA driver with which one of xllamacpp's wheels drives this card."""
    needs = (wheel.least_driver(generation(card)) for wheel in CUDA if wheel.kind == "xllamacpp")
    return min(filter(None, needs), default=None)


def generation(card: Device) -> int:
    """86 for "sm_86", and 0 where it is unknown."""
    return _number(card.architecture.removeprefix("sm_")) or 0


def _number(text: str) -> int | None:
    found = re.match(r"\d+", text)
    return int(found[0]) if found else None
