"""The shape of a model that drafts for itself with its multi-token prediction layers."""

from msgspec import structs

from outrider_proxy.estimate.shape import Shape
from outrider_proxy.fleet.header import ModelHeader


def has_prediction_layers(header: ModelHeader) -> bool:
    """Whether it can draft for itself. Many files name such layers and leave their tensors out."""
    first = header.integer("block_count") - header.integer("nextn_predict_layers")
    return any(name.startswith(f"blk.{first}.nextn.") for name in header.tensors)


def with_prediction_layers(shape: Shape, draft_tokens: int) -> Shape:
    """The shape with the blocks that are otherwise skipped, each like the fullest that attends."""
    # A recurrent block keeps its state after each guess, so that a wrong one can be taken back.
    copies = 1 + draft_tokens
    blocks = [structs.replace(each, state=each.state * copies) for each in shape.blocks]
    fullest = max(blocks, key=lambda each: (not each.window, each.keys + each.values))
    added = [structs.replace(fullest, caches=True, state=0)] * shape.skipped_blocks
    return structs.replace(
        shape,
        blocks=(*blocks, *added),
        skipped_blocks=0,
        weights_of=(*shape.weights_of, *range(len(blocks), len(blocks) + len(added))),
    )
