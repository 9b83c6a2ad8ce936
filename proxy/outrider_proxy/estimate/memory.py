"""The memory that llama.cpp will take for a model, layer by layer, from its header alone.

All sizes are in bytes. The GPU runtime's allowance and the safety margin are placement's to add.
docs/placement.md says how close it comes. A split may take less, since llama.cpp does without a
pipeline's copies when they do not fit.

These follow llama.cpp's source, and have not been measured: the states of RWKV, Kimi Linear,
MiniMax-01, Nemotron-H and Falcon-H1; window patterns other than those of Gemma 3, Gemma 4 and
gpt-oss; CUDA's copy of a quantised cache; and projectors for sound or for any resolution.
"""

import re
from collections import Counter
from itertools import zip_longest

from msgspec import Struct, structs

from outrider_proxy.estimate import buffers
from outrider_proxy.estimate.architectures import ENCODERS, LAZY_EMBEDDINGS, LEAST_LAZY_BYTES
from outrider_proxy.estimate.components import ComponentMemory, component_memory
from outrider_proxy.estimate.dry_run import corrected
from outrider_proxy.estimate.shape import MAX_CONTEXT, Shape, dimension, read_shape
from outrider_proxy.estimate.speculation import with_prediction_layers
from outrider_proxy.fleet.header import ModelHeader
from outrider_proxy.fleet.models import Pooling, RunConfig

# Tables that a token reads one row of. llama.cpp never offloads them.
HOST_TENSORS = ("token_embd.", "position_embd.", "token_types.", "per_layer_token_embd.")
# Named as if they belonged to no block, but kept with the first.
FIRST_BLOCK_TENSORS = ("token_embd_norm.", "per_layer_model_proj.", "per_layer_proj_norm.")
BLOCK_TENSOR = re.compile(r"(?:enc\.|dec\.)?blk\.([0-9]+)\.")
# What --cpu-moe and --n-cpu-moe move.
EXPERT_TENSOR = re.compile(r"\.ffn_(?:up|down|gate|gate_up)_(?:ch)?exps")

POOLING_TYPES: dict[int, Pooling] = {1: "mean", 2: "cls", 3: "last", 4: "rank"}
# A reranker's last layer. Its header seldom names a pooling.
SCORE_TENSOR, POOLER_TENSOR = "cls.output.weight", "cls.weight"


class Layer(Struct, frozen=True):
    weights: int
    # The part of `weights` that expert offload moves to RAM.
    experts: int
    # KV cache and recurrent state, for all slots.
    kv: int
    # Weights read for each generated token: of the experts, only the active ones.
    read: int
    # The part of `read` that is experts.
    experts_read: int
    # An earlier layer's cache that this one reads. On another device, it needs a copy.
    shared_kv: int = 0
    # LoRA adapters, which lie beside the weights that they change.
    adapters: int = 0


class MemoryEstimate(Struct, frozen=True):
    # Every block and then the output layer, as -ngl and --tensor-split count them.
    layers: tuple[Layer, ...]
    # Stays in RAM whatever is offloaded.
    host_weights: int
    # Every loaded tensor once, with the adapters but no other component. The layers and
    # `host_weights` add up to more where the output layer holds a copy of the token embedding.
    weights: int
    # On the GPU that holds the output layer, or the only one.
    compute: int
    # On each other GPU of a split.
    compute_other: int
    surcharges: buffers.Surcharges
    components: dict[str, ComponentMemory]
    # The parameters that take part in generating one token.
    active_parameters: int
    # The values that pass from one layer to the next for each token, and that the last one gives.
    width: int
    vocabulary: int

    @property
    def all_components(self) -> int:
        return sum(each.total for each in self.components.values())


def estimate_memory(header: ModelHeader, config: RunConfig) -> MemoryEstimate:
    """Estimate a model's memory. Raises ValueError, worded for people, for a senseless header."""
    shape = plain = read_shape(header)
    if config.draft == "mtp":
        shape = with_prediction_layers(plain, config.draft_tokens)
    weights, experts, host_weights = _assign_tensors(header, shape)
    loaded = sum(weights) + host_weights
    if shape.vocabulary and "output.weight" not in header.tensors:
        weights[-1] += header.tensors.get("token_embd.weight", 0)

    caches, more_compute = corrected(header, plain, config)
    if config.draft == "mtp":
        pairs = zip_longest(caches, buffers.cache_sizes(shape, config), fillvalue=0)
        caches = [max(pair) for pair in pairs]
    uncached = [0] * (shape.skipped_blocks + 1)
    caches, shared = caches + uncached, buffers.shared_cache_sizes(shape, config) + uncached
    runs = Counter(map(shape.weights_of.index, shape.weights_of))
    layers, (adapters, host_adapters) = [], _assign_adapters(header, len(weights))
    for index, (size, expert_size, cache) in enumerate(zip(weights, experts, caches, strict=True)):
        active = expert_size * shape.experts_used // shape.experts if shape.experts else expert_size
        read, times = size - expert_size + active, runs.get(index, 1)
        lora = adapters[index]
        layers.append(
            Layer(
                size, expert_size, cache, times * (read + lora), times * active, shared[index], lora
            )
        )

    in_blocks = (size for name, size in header.tensors.items() if BLOCK_TENSOR.match(name))
    compute, compute_other, surcharges = buffers.compute_sizes(
        plain, config, max(in_blocks, default=0)
    )
    components = component_memory(header, config)
    if config.draft == "mtp":
        # Those layers run in a context of their own, with a second compute buffer.
        compute *= 2
    elif config.draft == "model" and header.draft:
        components["draft"] = _draft_memory(header.draft, config)
    return MemoryEstimate(
        layers=tuple(layers),
        host_weights=host_weights + host_adapters - _read_lazily(header),
        weights=loaded + sum(adapters) + host_adapters - _read_lazily(header),
        compute=compute + more_compute,
        compute_other=compute_other + more_compute,
        surcharges=surcharges,
        components=components,
        active_parameters=_active_parameters(header, shape, layers, loaded),
        width=shape.width,
        vocabulary=shape.vocabulary,
    )


def header_pooling(header: ModelHeader) -> Pooling | None:
    """How an embedding model makes one vector of its input; None for a model that generates."""
    pooling = POOLING_TYPES.get(header.integer("pooling_type"))
    if header.architecture not in ENCODERS:
        return pooling
    if SCORE_TENSOR in header.tensors or (not pooling and POOLER_TENSOR in header.tensors):
        return "rank"
    return pooling or "mean"


def can_rank(header: ModelHeader) -> bool:
    return SCORE_TENSOR in header.tensors or POOLER_TENSOR in header.tensors


def trained_context(header: ModelHeader) -> int:
    """The longest context that the model was trained for. Raises ValueError if it names none."""
    if context := dimension(header, "context_length", limit=MAX_CONTEXT):
        return context
    raise ValueError("The header gives no context_length, so the file is not a language model.")


def _draft_memory(header: ModelHeader, config: RunConfig) -> ComponentMemory:
    """A draft model's weights, its cache for the same context and slots, and its compute buffer."""
    try:
        own = estimate_memory(header, structs.replace(config, draft="", draft_tokens=0))
    except ValueError as error:
        raise ValueError(f"The draft model cannot be used. {error}") from error
    return ComponentMemory(own.weights + sum(layer.kv for layer in own.layers) + own.compute)


def _assign_tensors(header: ModelHeader, shape: Shape) -> tuple[list[int], list[int], int]:
    """The weights of each layer, the experts among them, and the weights that stay in RAM."""
    blocks = len(shape.blocks) + shape.skipped_blocks
    weights, experts, host_weights = [0] * (blocks + 1), [0] * (blocks + 1), 0
    for name, size in header.tensors.items():
        if match := BLOCK_TENSOR.match(name):
            index = int(match[1])
            if index >= blocks:
                raise ValueError(f"The header has {blocks} blocks, but a tensor {name!r}.")
            if index in shape.weights_of:
                index = shape.weights_of.index(index)
                weights[index] += size
                experts[index] += size if EXPERT_TENSOR.search(name) else 0
        elif name.startswith(HOST_TENSORS):
            host_weights += size
        else:
            weights[0 if name.startswith(FIRST_BLOCK_TENSORS) else -1] += size
    for index, block in enumerate(shape.blocks):
        # Pruned models keep some blocks that do nothing.
        is_first_run = shape.weights_of.index(shape.weights_of[index]) == index
        if (
            is_first_run
            and not weights[index]
            and (block.keys or block.state or block.feed_forward)
        ):
            raise ValueError(
                f"Block {index} of {blocks} has no tensors, so the file is only a part of a model."
            )
    return weights, experts, host_weights


def _assign_adapters(header: ModelHeader, layers: int) -> tuple[list[int], int]:
    """The adapters' tensors in each layer, and those that stay in RAM."""
    sizes, on_host = [0] * layers, 0
    for name, size in (each for adapter in header.adapters for each in adapter.tensors.items()):
        if name.startswith(HOST_TENSORS):
            on_host += size
        else:
            match = BLOCK_TENSOR.match(name)
            sizes[min(int(match[1]), layers - 1) if match else -1] += size
    return sizes, on_host


def _read_lazily(header: ModelHeader) -> int:
    """The size of a table that stays on the disk. The engine reads a row of it for each token."""
    size = header.tensors.get("per_layer_token_embd.weight", 0)
    return size if header.architecture in LAZY_EMBEDDINGS and size > LEAST_LAZY_BYTES else 0


def _active_parameters(header: ModelHeader, shape: Shape, layers: list[Layer], loaded: int) -> int:
    # The header has each tensor's bytes but not its elements, so skipped blocks count by size.
    parameters = header.parameter_count * loaded // max(1, sum(header.tensors.values()))
    idle = 0
    for block, layer in zip(shape.blocks, layers, strict=False):
        if layer.experts:
            expert = 3 * shape.width * (shape.expert_width or block.feed_forward)
            idle += expert * (shape.experts - shape.experts_used)
    if idle < parameters:
        return parameters - idle
    # Its experts are not the usual three matrices.
    return parameters * sum(layer.read for layer in layers) // max(1, loaded)
