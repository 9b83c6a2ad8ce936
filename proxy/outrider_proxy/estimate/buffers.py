"""The buffers that llama.cpp allocates beside the weights: caches, and room to compute in."""

from collections.abc import Iterable

from msgspec import Struct

from outrider_proxy.estimate.shape import Block, Shape
from outrider_proxy.fleet.models import KvType, RunConfig

UBATCH = 512
CELL_PADDING = 256
FLOAT = 4
HALF = 2
INDEX = 8

BYTES_PER_32_VALUES: dict[KvType, int] = {
    "f32": 128, "f16": 64, "bf16": 64, "q8_0": 34, "q5_1": 24, "q5_0": 22, "q4_1": 20, "q4_0": 18,
    "iq4_nl": 18,
}  # fmt: skip

# Copies of a token's hidden state that are alive beside the largest step of a block.
HIDDEN_COPIES = 4
# A split over GPUs alone is a pipeline: each GPU keeps this many copies of what it is sent.
PIPELINE_COPIES = 4
# The further hidden states that this comes to, on the first GPU and on each later one.
_PIPELINE_FIRST, _PIPELINE_LATER = 12, 7


class Surcharges(Struct, frozen=True):
    """What a layout or a build adds to a GPU's compute buffer."""

    # In a pipeline, on its first GPU and on each later one.
    pipeline_first: int
    pipeline_later: int
    # The first GPU reads prompts for what stays in RAM. It borrows one tensor at a time, and of
    # whole layers also their cache.
    cpu_experts: int
    cpu_layers: int
    # Builds older than the default engine keep a whole batch's logits, and reuse less room.
    old_build: int


def ubatch_of(engine_args: Iterable[str]) -> int:
    """The physical batch that a model's stored arguments ask for, or 0."""
    given = dict(each.partition(" ")[::2] for each in engine_args)
    if given.keys().isdisjoint(("--batch-size", "--ubatch-size")):
        return 0
    ubatch = int(given.get("--ubatch-size", UBATCH))
    return min(ubatch, int(given.get("--batch-size", ubatch)))


def cache_sizes(shape: Shape, config: RunConfig) -> list[int]:
    """Each block's KV cache and recurrent state, for all slots."""
    reads = zip(shape.blocks, _cache_reads(shape, config), strict=True)
    return [size * block.caches + config.slots * FLOAT * block.state for block, size in reads]


def shared_cache_sizes(shape: Shape, config: RunConfig) -> list[int]:
    """For each block that reads an earlier block's cache, the size of that cache."""
    has_cache = any(block.caches for block in shape.blocks)
    reads = zip(shape.blocks, _cache_reads(shape, config), strict=True)
    return [size if has_cache and not block.caches else 0 for block, size in reads]


def compute_sizes(
    shape: Shape, config: RunConfig, largest_tensor: int = 0
) -> tuple[int, int, Surcharges]:
    """The compute buffer of the GPU that holds the output layer, that of any other, and surcharges.

    Steps reuse each other's room, so the buffer is the largest step plus what stays alive.
    """
    tokens, kinds = _ubatch(config), set(shape.blocks)
    hidden = FLOAT * tokens * shape.width
    per_layer = FLOAT * tokens * shape.per_layer_inputs
    # Full and sliding layers have a cache and a mask each.
    caches = {block.window: block for block in kinds if block.keys}.values()
    mask_values = tokens * sum(_cells(block, config) for block in caches)
    if config.flash_attention:
        inputs = HALF * mask_values
    else:
        # The transposed values are written through an index for each.
        indices = tokens * sum(block.values for block in caches if block.caches)
        inputs = FLOAT * mask_values + INDEX * indices

    feed_forward = max(_feed_forward_step(block, shape, config) for block in kinds)
    attention = max(_attention_step(block, shape, config) for block in kinds)
    step = max(feed_forward, attention)
    batch_logits = FLOAT * tokens * shape.vocabulary
    outputs = max(config.slots, min(tokens, config.slots * (1 + config.draft_tokens)))
    logits = batch_logits if config.pooling else FLOAT * outputs * shape.vocabulary
    # Two of a feed-forward step's three results are alive beside its weights.
    with_tensor = max(step, largest_tensor + 2 * feed_forward // 3)
    # Flash attention was measured to copy a latent cache three times.
    cache = max(_cache_reads(shape, config)) * (3 if shape.latent and config.flash_attention else 1)
    with_cache = max(with_tensor, attention + cache)
    more = PIPELINE_COPIES - 1
    # Without any attention, a block's recurrence was measured to cross each cut, there and back.
    crossing = 0 if caches else PIPELINE_COPIES * FLOAT * tokens * shape.state_width
    second_masks = FLOAT * mask_values * config.flash_attention
    projections = FLOAT * tokens * max(each.queries + each.keys + each.values for each in kinds)
    surcharges = Surcharges(
        pipeline_first=more * (inputs + per_layer) + _PIPELINE_FIRST * hidden + crossing,
        pipeline_later=more * inputs + _PIPELINE_LATER * hidden + 2 * crossing,
        cpu_experts=with_tensor - step,
        cpu_layers=with_cache - step,
        old_build=second_masks + hidden + projections + max(0, batch_logits - max(step, logits)),
    )
    alive = inputs + 2 * per_layer + HIDDEN_COPIES * hidden
    return alive + max(step, logits), alive + step, surcharges


def _cache_reads(shape: Shape, config: RunConfig) -> list[int]:
    """The size of the cache that each block attends to, for all slots."""
    # Without flash attention the values are stored transposed, at one width for all blocks.
    widest = 0 if config.flash_attention else max(block.values for block in shape.blocks)
    sizes = []
    for block in shape.blocks:
        values = 0 if shape.latent else max(block.values, widest)
        width = block.keys + values + block.index_keys
        per_cell = width * BYTES_PER_32_VALUES[config.kv_type] // 32
        sizes.append(config.slots * _cells(block, config) * per_cell if block.keys else 0)
    return sizes


def _feed_forward_step(block: Block, shape: Shape, config: RunConfig) -> int:
    """The room for a block's feed-forward network or its recurrence, whichever is larger."""
    # Gate, up and their product; then each expert's result, before and after it is weighted.
    dense = 3 * block.feed_forward
    expert = max(3 * (shape.expert_width or block.feed_forward), 2 * shape.width)
    tokens = _ubatch(config)
    recurrence = 4 * tokens * shape.state_width + 2 * config.slots * block.state
    return FLOAT * max(
        tokens * dense, tokens * shape.experts_used * expert, recurrence if block.state else 0
    )


def _attention_step(block: Block, shape: Shape, config: RunConfig) -> int:
    tokens, cells = _ubatch(config), _cells(block, config)
    # The result, before and after its heads are merged.
    size = FLOAT * tokens * 2 * block.queries
    if not config.flash_attention:
        # Every head's score for every cell, and with latent attention a transposed copy of V.
        size += FLOAT * tokens * block.heads * cells
        size += HALF * config.slots * cells * block.values if shape.latent else 0
    elif config.kv_type != "f16":
        # For a prompt, the kernels work on a half-precision copy of the block's cache.
        size += HALF * config.slots * cells * (block.keys + block.values)
    return size


def _ubatch(config: RunConfig) -> int:
    # An embedding's input cannot be cut into batches.
    if config.pooling:
        return config.context
    return min(config.ubatch or UBATCH, config.context * config.slots)


def _cells(block: Block, config: RunConfig) -> int:
    """Tokens that one slot keeps in the block's cache."""
    cells = min(config.context, block.window + _ubatch(config)) if block.window else config.context
    return -(-cells // CELL_PADDING) * CELL_PADDING
