"""How one agent is set up."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class EngineChoice:
    kind: str
    path: Path | None = None
    # The ids of GPUs that it lists but has no kernels for.
    left_out: tuple[str, ...] = ()


@dataclass(frozen=True)
class Attach:
    """A server that Outrider did not start."""

    url: str
    key_file: Path | None = None


@dataclass(frozen=True)
class Sharing:
    """When a shared host's GPUs count as wanted by its owner."""

    is_on: bool = False
    # The rise in what other programs hold on a card.
    mib: int = 1024
    busy_percent: float = 25
    quiet_seconds: float = 120


@dataclass(frozen=True)
class Pooling:
    """How a host takes part in replicas that span hosts."""

    is_on: bool = False
    listen: tuple[str, int] = ("0.0.0.0", 0)
    cache_gib: float = 64


@dataclass(frozen=True)
class AgentSettings:
    data_dir: Path
    name: str | None = None
    models_dirs: tuple[Path, ...] = ()
    # Single model files outside those directories that may be served too.
    model_files: tuple[Path, ...] = ()
    # Empty: those from `outrider engine install`, and the default one.
    engines: tuple[EngineChoice, ...] = ()
    engine_arguments: tuple[str, ...] = ()
    engine_environment: Mapping[str, str] = field(default_factory=dict)
    # Ids, UUIDs or indices. None: all.
    gpus: tuple[str, ...] | None = None
    threads: int | None = None
    reserve_mib: int = 0
    max_gpus_per_replica: int | None = None
    # How often an idle replica is probed.
    probe_seconds: float = 20
    # The least silence after which an engine is killed as frozen.
    frozen_seconds: float = 10
    # Healthy loads have taken 24 minutes, so it is the lack of progress that ends one.
    stuck_load_seconds: float = 180
    # Disk space for files that are fetched ahead of a move, and the space that they leave free.
    stage_gib: float = 64
    stage_floor_gib: float = 10
    # The most that the store may hold. None: as much as the disk does.
    store_gib: float | None = None
    # Disk space for saved prompts, and whether they may go to and come from other hosts.
    prompt_cache_gib: float = 8
    carries_prompts: bool = True
    attach: tuple[Attach, ...] = ()
    max_ram_mib: int | None = None
    pooling: Pooling = field(default_factory=Pooling)
    sharing: Sharing = field(default_factory=Sharing)
