"""Transcribes a GGUF header, skipping the vocabulary. The file may be anything at all."""

import math
import re
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

from outrider_agent.models.gguf.infill_markers import InfillMarkers
from outrider_agent.models.gguf.stream import ARRAY, NUMBER_FORMATS, STRING, GgufStream
from outrider_agent.models.gguf.tensor_types import BLOCK_SIZES, FILE_TYPES
from outrider_protos.errors import OutriderError
from outrider_protos.v1 import model_pb2

# Each is several times what the largest real model needs. Together they keep the message of the
# most hostile header under 1 MiB.
MAX_TENSORS = 8192
MAX_KEYS = 1024
MAX_KEY_BYTES = 160
MAX_NUMBERS = 16384
# A longer list is not one number per layer, and is skipped.
MAX_LIST = 1024
MAX_TENSOR_BYTES = 2**40
# A longer chat template is skipped.
MAX_TEMPLATE_BYTES = 64 * 1024
# ggml's own limits.
MAX_NAME_BYTES = 63
MAX_DIMENSIONS = 4

_TEMPLATE, _TOOL_USE_TEMPLATE = "tokenizer.chat_template", "tokenizer.chat_template.tool_use"


@dataclass
class Metadata:
    """What a header holds, including that which the proxy is not sent."""

    architecture: str = ""
    tokens: int = 0
    # Where the first of them lies in the file.
    tokens_at: int = 0
    numbers: dict[str, tuple[float, ...]] = field(default_factory=dict)
    templates: dict[str, str | None] = field(default_factory=dict)
    # The short strings, the keys of the lists of strings, and each tensor's dimensions.
    texts: dict[str, str] = field(default_factory=dict)
    text_lists: set[str] = field(default_factory=set)
    shapes: dict[str, tuple[int, ...]] = field(default_factory=dict)

    def integer(self, key: str, default: int) -> int:
        return int((self.numbers.get(key) or (default,))[0])


def read_header(stream: BinaryIO, size: int, name: str) -> model_pb2.ModelHeader:
    """The header of the file of `size` bytes that `stream` is at the start of.

    Blocks. Calls only `stream.read`, and stops within a block of the header's end. The result
    for a later part of a split file has only tensors: see `merge_parts`.
    """
    return read_header_and_metadata(stream, size, name)[0]


def read_header_and_metadata(
    stream: BinaryIO, size: int, name: str
) -> tuple[model_pb2.ModelHeader, Metadata]:
    gguf, markers = GgufStream(stream, size, name), InfillMarkers()
    gguf.on_block = markers.feed
    _check_format(gguf)
    tensor_count, key_count = gguf.unpack("QQ")
    if tensor_count > MAX_TENSORS or key_count > MAX_KEYS:
        raise gguf.corrupt(f"it claims {tensor_count:,} tensors and {key_count:,} keys")
    metadata = _read_metadata(gguf, key_count)
    if not metadata.architecture and not metadata.integer("split.no", 0):
        raise OutriderError(
            f"{name} names no architecture, so it is no model. Choose another file."
        )

    prefix = metadata.architecture + "."
    vocabulary = metadata.tokens or metadata.integer(prefix + "vocab_size", 0)
    if not 0 <= vocabulary < 2**31:
        raise gguf.corrupt(f"it claims a vocabulary of {vocabulary:.3g} tokens")
    header = model_pb2.ModelHeader(
        architecture=metadata.architecture,
        values=[
            model_pb2.HeaderValue(key=key.removeprefix(prefix), numbers=numbers)
            for key, numbers in metadata.numbers.items()
            if key.startswith(prefix)
        ],
        vocabulary_size=vocabulary,
        quantization=FILE_TYPES.get(metadata.integer("general.file_type", -1), ""),
        chat_template=metadata.templates.get(_TEMPLATE, ""),
        fills_in=markers.are_complete(metadata.numbers),
        tool_use_template=metadata.templates.get(_TOOL_USE_TEMPLATE) or "",
    )
    _read_tensors(gguf, tensor_count, metadata, header)
    return header, metadata


def merge_parts(parts: Sequence[model_pb2.ModelHeader]) -> model_pb2.ModelHeader:
    """One header for the parts of a split file, given in order. A whole file is one part."""
    if not parts or not parts[0].architecture:
        raise OutriderError(
            "This is a later part of a split GGUF file. Name the first part (…-00001-of-….gguf)."
        )
    merged = model_pb2.ModelHeader()
    merged.CopyFrom(parts[0])
    for part in parts[1:]:
        if repeated := set(part.tensors) & set(merged.tensors):
            raise OutriderError(
                f"Two parts both hold the tensor {min(repeated)!r}, so they are not of one split "
                "GGUF file. Download all the parts again, from one source."
            )
        merged.tensors.update(part.tensors)
        merged.parameter_count += part.parameter_count
        if len(merged.tensors) > MAX_TENSORS:
            raise OutriderError(
                f"The parts claim over {MAX_TENSORS:,} tensors, which no model has. "
                "Download them again, or choose another file."
            )
    return merged


def _check_format(gguf: GgufStream) -> None:
    start = gguf.peek(64)
    if not start.startswith(b"GGUF"):
        raise OutriderError(f"{gguf.name} is not a GGUF file{_diagnose(start)}")
    _, version = gguf.unpack("4sI")
    if version in (2, 3):
        return
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise OutriderError(f"{gguf.name} is a big-endian GGUF file. Choose a little-endian one.")
    if version == 1:
        raise OutriderError(
            f"{gguf.name} is GGUF version 1, which llama.cpp no longer loads. "
            "Choose a newer conversion of the model."
        )
    raise OutriderError(
        f"{gguf.name} claims GGUF version {version}, and Outrider reads 2 and 3. "
        "Download it again, or upgrade Outrider."
    )


def _diagnose(start: bytes) -> str:
    """The end of the sentence that refuses a file with these first bytes, and the remedy."""
    if not start:
        return ": it is empty. Download it again."
    if start.startswith(b"version https://git-lfs"):
        return " but a Git LFS pointer. Run `git lfs pull`, or download the file itself."
    if start[4:10] == b'\0\0\0\0{"':
        return " but safetensors. To have it converted, name the model's repository instead."
    if re.match(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|\?xml)", start, re.IGNORECASE):
        return (
            " but an HTML page. Use the address of the file itself (on Hugging Face, with "
            "/resolve/ in place of /blob/), and check whether it needs a login."
        )
    if start[:4] in (b"lmgg", b"fmgg", b"tjgg"):
        return " but in the older GGML format. Choose a GGUF conversion of the model."
    return f": it starts with {start[:8]!r}. Check the path or address, or download it again."


def _read_metadata(gguf: GgufStream, key_count: int) -> Metadata:
    metadata = Metadata()
    kept = 0
    for _ in range(key_count):
        key = gguf.text("a key", MAX_KEY_BYTES)
        (kind,) = gguf.unpack("I")
        if key == "general.architecture" and kind == STRING:
            metadata.architecture = gguf.text("the architecture", MAX_NAME_BYTES)
            if not metadata.architecture.isprintable():
                raise gguf.corrupt(f"its architecture is {metadata.architecture!r}")
            continue
        if key in (_TEMPLATE, _TOOL_USE_TEMPLATE) and kind == STRING:
            metadata.templates[key] = gguf.optional_text(MAX_TEMPLATE_BYTES)
            continue
        if kind == STRING:
            metadata.texts[key] = gguf.optional_text(MAX_NAME_BYTES) or ""
            continue
        kind, count = gguf.unpack("IQ") if kind == ARRAY else (kind, 1)
        if kind == STRING:
            if key == "tokenizer.ggml.tokens":
                metadata.tokens, metadata.tokens_at = count, gguf.position
            gguf.skip_strings(count)
            metadata.text_lists.add(key)
        elif kind == ARRAY:
            raise gguf.corrupt(f"{key!r} is a nested array, which llama.cpp does not load")
        elif kind not in NUMBER_FORMATS:
            raise gguf.corrupt(f"{key!r} has the unknown type {kind}")
        elif count > MAX_LIST:
            gguf.skip(count * struct.calcsize("<" + NUMBER_FORMATS[kind]))
        else:
            kept += count
            if kept > MAX_NUMBERS:
                raise gguf.corrupt(f"its settings hold over {MAX_NUMBERS:,} numbers")
            numbers = gguf.unpack(f"{count}{NUMBER_FORMATS[kind]}")
            # No size is infinite, and JSON could not store the value.
            if all(map(math.isfinite, numbers)):
                metadata.numbers[key] = numbers
    return metadata


def _read_tensors(
    gguf: GgufStream, count: int, metadata: Metadata, header: model_pb2.ModelHeader
) -> None:
    alignment = metadata.integer("general.alignment", 32)
    if not 0 < alignment < 2**32 or alignment.bit_count() != 1:
        raise gguf.corrupt("its alignment is not a power of two")
    data_end = 0
    for _ in range(count):
        name = gguf.text("a tensor's name", MAX_NAME_BYTES)
        metadata.shapes[name], size = _read_shape(gguf, name)
        if name in header.tensors:
            raise gguf.corrupt(f"it lists the tensor {name!r} twice")
        # llama.cpp insists on this too: tensors follow each other, in order.
        (offset,) = gguf.unpack("Q")
        if offset != _round_up(data_end, alignment):
            raise gguf.corrupt(f"the tensor {name!r} does not start where the one before it ends")
        data_end = offset + size
        header.tensors[name] = size
        header.parameter_count += math.prod(metadata.shapes[name])
    needed = _round_up(gguf.position, alignment) + data_end
    if data_end and needed > gguf.size:
        raise OutriderError(
            f"{gguf.name} is truncated: it has {gguf.size:,} bytes, and its tensors need "
            f"{needed:,}. Download it again."
        )


def _read_shape(gguf: GgufStream, name: str) -> tuple[tuple[int, ...], int]:
    """A tensor's dimensions, and its size in bytes."""
    (dimensions,) = gguf.unpack("I")
    if dimensions > MAX_DIMENSIONS:
        raise gguf.corrupt(f"the tensor {name!r} has {dimensions:,} dimensions")
    *shape, kind = gguf.unpack(f"{dimensions}QI")
    if kind not in BLOCK_SIZES:
        raise OutriderError(
            f"{gguf.name} stores {name!r} as ggml type {kind}, which is withdrawn, very new or "
            "from a fork of llama.cpp. Choose another quantisation, such as Q4_K_M."
        )
    block, block_bytes = BLOCK_SIZES[kind]
    if (shape[0] if shape else 1) % block:
        raise gguf.corrupt(f"the rows of the tensor {name!r} are not whole blocks of its type")
    elements = math.prod(shape)
    size = elements // block * block_bytes
    if size > MAX_TENSOR_BYTES:
        raise gguf.corrupt(f"the tensor {name!r} claims {size:.3g} bytes")
    return tuple(shape), size


def _round_up(value: int, step: int) -> int:
    return -(-value // step) * step
