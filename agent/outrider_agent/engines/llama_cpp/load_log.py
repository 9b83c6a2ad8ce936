"""What an engine's own output says about where a model went, or why it did not load."""

import re
from collections import defaultdict
from collections.abc import Container

_PREFIX = re.compile(r"\x1b\[[\d;]*m|^[\d.]+ [DIWE] ")
_BUFFER = re.compile(
    r"(\S+) +(model|LoRA|KV|RS|DSV4 \S+ state|compute) buffer size = +(\d+(?:\.\d+)?) MiB"
)
_USING = re.compile(r"using device (\S+) .*\(([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.\d)\)", re.I)
# The last figure is for generating a token. Older builds write "graph splits = 9 (with bs=512), 2".
_SPLITS = re.compile(
    r"(?:sched_reserve|llama_context): graph.* splits = (?:\d+ / |\d+ \(with bs=\d+\), )?(\d+)"
)
_NO_FLASH_ATTENTION = re.compile(r"Flash Attention .*set to disabled|flash_attn .* forcing off")
_INFILL_MARKER = re.compile(r"print_info: FIM ([A-Z]{3}) token += (\d{1,9}) ")
# The lines after this are of the draft's own context.
_DRAFT_BEGINS = re.compile(r": (loading draft model '|creating MTP draft context)")
_NO_SPECULATION = re.compile(
    r"speculative decoding not supported.*|failed to initialize speculative decoding.*"
)
_ORIGINAL_CONTEXT = re.compile(r"print_info: n_ctx_orig_yarn += (\d{1,9})$")
# Lines that quote the model file, whose words must not pass for the engine's.
_QUOTES_MODEL = re.compile(r"llama_model_loader: - |print_info: |load: +(- \d|control)")
# Lines about one request. They can quote its prompt or answer, and say nothing of the engine.
_QUOTES_REQUEST = re.compile(r"got exception|send_error|parsing grammar|Failed to parse input")
_OUT_OF_MEMORY = re.compile(
    r"out of memory|OutOf(Device|Host)Memory|bad_alloc|insufficient memory"
    r"|(failed|unable) to allocate|allocation of size \d+ failed",
    re.I,
)
_NO_KERNELS = re.compile(
    r"no kernel image is available|no device code compatible|invalid device function"
    r"|NoBinaryForGpu|PTX was compiled with an unsupported toolchain|Cannot read .*TensileLibrary"
)
_FATAL = re.compile(
    r"^error(:| while)|error loading model|GGML_ASSERT|(CUDA|ROCm) error:|what\(\):|device lost"
)
_ANY_ERROR = re.compile(r"^[\d.]+ E |\berror:|\bfailed to\b|^\w+Error\b")
# From the most telling to the least. Within one rank the first line wins: the rest follow from it.
_CAUSES = (_NO_KERNELS, _OUT_OF_MEMORY, _FATAL, _ANY_ERROR)


class LoadLog:
    """What an engine logs of its load. Devices go by `Command.device_names`, and RAM by "CPU"."""

    def __init__(self) -> None:
        self.pci: dict[str, str] = {}
        # The runs of operations on one device that a token passes through. None until logged.
        self.graph_splits: int | None = None
        # It was left to the engine, which found no kernel for this model on one of its devices.
        self.without_flash_attention = False
        # The ids of the model's fill-in-the-middle tokens, by llama.cpp's names: "PRE", "SUF".
        self.infill_markers: dict[str, int] = {}
        # What the engine said, if it was given a draft and runs without.
        self.no_speculation: str | None = None
        self._is_of_draft = False
        # The context that the model had before any RoPE scaling. 0 until logged.
        self.original_context = 0
        self.has_loaded = False
        self.out_of_memory = False
        self.no_kernels = False
        self.cause: str | None = None
        self._cause_rank = len(_CAUSES)
        self._sizes: dict[tuple[str, str], float] = defaultdict(float)

    @property
    def buffers_mib(self) -> dict[str, float]:
        """Weights, adapters, KV cache, recurrent state and compute buffers."""
        return self._by_device({purpose for _, purpose in self._sizes})

    @property
    def weights_mib(self) -> dict[str, float]:
        return self._by_device({"model"})

    @property
    def kv_mib(self) -> float:
        """The KV cache, on all devices together."""
        return sum(self._by_device({"KV"}).values())

    def feed(self, line: str) -> None:
        if (found := _INFILL_MARKER.search(line)) and not self._is_of_draft:
            self.infill_markers[found[1]] = int(found[2])
        if (found := _ORIGINAL_CONTEXT.search(line)) and not self._is_of_draft:
            self.original_context = int(found[1])
        if _QUOTES_MODEL.search(line) or _QUOTES_REQUEST.search(line):
            return
        if found := _BUFFER.search(line):
            buffer, purpose, mib = found.groups()
            if purpose == "compute":
                # A graph that is reserved again replaces its buffer.
                purpose = f"compute, {line[: found.start()].split()[-1:]}, {self._is_of_draft}"
                self._sizes[buffer, purpose] = 0
            self._sizes[buffer, purpose] += float(mib)
        elif found := _USING.search(line):
            self.pci[found[1]] = found[2].lower()
        elif found := _SPLITS.search(line):
            self.graph_splits = self.graph_splits if self._is_of_draft else int(found[1])
        elif _DRAFT_BEGINS.search(line):
            self._is_of_draft = True
        elif found := _NO_SPECULATION.search(line):
            self.no_speculation = found[0].strip()[:200]
        elif _NO_FLASH_ATTENTION.search(line):
            self.without_flash_attention |= not self._is_of_draft
        elif line.rstrip().endswith(": model loaded"):
            self.has_loaded = True
            # Nothing so far was fatal. From here on, only a crash is a cause.
            self.cause, self.out_of_memory, self.no_kernels = None, False, False
            self._cause_rank, self._is_of_draft = _CAUSES.index(_ANY_ERROR), False
        elif "pinned memory" not in line:  # the engine does without
            self._note_trouble(line)

    def _note_trouble(self, line: str) -> None:
        self.no_kernels |= bool(_NO_KERNELS.search(line))
        self.out_of_memory |= bool(_OUT_OF_MEMORY.search(line))
        text = _PREFIX.sub("", line).strip()
        for rank, pattern in enumerate(_CAUSES[: self._cause_rank]):
            if pattern.search(text) or pattern.search(line):
                self.cause, self._cause_rank = text.removeprefix("error: ")[:500], rank
                return

    def _by_device(self, purposes: Container[str]) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for (buffer, purpose), mib in self._sizes.items():
            if purpose in purposes:
                on_host = buffer.startswith(("CPU", "BLAS", "AMX")) or buffer.endswith("_Host")
                totals["CPU" if on_host else buffer.partition("_")[0]] += mib
        return dict(totals)
