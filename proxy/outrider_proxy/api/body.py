"""Reading a request's JSON body, within limits."""

import asyncio
import codecs
import gzip
import io
import sys
import zlib
from typing import TypeVar

import msgspec
from aiohttp import web

from outrider_proxy.errors import ApiError, invalid

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

LARGEST_BODY = 64 * 1024 * 1024
_READ_SECONDS = 120
# Engines parse schemas by recursion.
_DEEPEST = 64


async def read_json(request: web.Request, kind: type[T], *, strict: bool = True) -> T:
    """The content type is ignored: `curl -d` sends a wrong one."""
    return parse_json(await read_body(request), kind, strict=strict)


async def read_body(request: web.Request) -> bytes:
    try:
        if request.content.is_eof():
            body = await request.read()
        else:
            async with asyncio.timeout(_READ_SECONDS):
                body = await request.read()
    except web.HTTPRequestEntityTooLarge:
        raise _too_large() from None
    except TimeoutError:
        message = f"The body did not arrive within {_READ_SECONDS} s. Send it again."
        raise ApiError(408, "body_timeout", message) from None
    except web.RequestPayloadError:
        raise invalid("The body's chunks are malformed. Send it again.") from None
    encoding = request.headers.get("Content-Encoding", "").strip().lower()
    if encoding in ("", "identity"):
        return body
    return await asyncio.to_thread(_decompress, body, encoding)


def parse_json(body: bytes, kind: type[T], *, strict: bool = True) -> T:
    try:
        return msgspec.json.decode(body.removeprefix(codecs.BOM_UTF8), type=kind, strict=strict)
    except msgspec.ValidationError as error:
        what, _, place = str(error).partition(" - at `$.")
        param = place.rstrip("`") or None
        raise invalid(f"{what[:200]}{f' at `{param}`' if param else ''}.", param) from None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        message = f"The body is not valid JSON ({error}). Send one JSON object, in UTF-8."
        raise ApiError(400, "invalid_json", message) from None


def _decompress(body: bytes, encoding: str) -> bytes:
    """Not left to aiohttp, which would do it on the event loop, and go on after a refusal."""
    try:
        match encoding:
            case "gzip" | "x-gzip":
                plain = gzip.GzipFile(fileobj=io.BytesIO(body)).read(LARGEST_BODY + 1)
            case "zstd":
                plain = zstd.ZstdFile(io.BytesIO(body)).read(LARGEST_BODY + 1)
            case "deflate":
                plain = zlib.decompressobj().decompress(body, LARGEST_BODY + 1)
            case _:
                message = "This Content-Encoding is not supported. Use gzip, zstd, deflate or none."
                raise ApiError(415, "unsupported_encoding", message)
    except (OSError, EOFError, zlib.error, zstd.ZstdError):
        raise invalid(f"The body is not valid {encoding}. Check its Content-Encoding.") from None
    if len(plain) > LARGEST_BODY:
        raise _too_large()
    return plain


def _too_large() -> ApiError:
    message = f"The body is larger than {LARGEST_BODY >> 20} MiB when decoded. Send less at once."
    return ApiError(413, "body_too_large", message)


def check_depth(value: object, param: str) -> None:
    level = [value]
    for _ in range(_DEEPEST):
        level = [
            child
            for each in level
            if isinstance(each, dict | list)
            for child in (each.values() if isinstance(each, dict) else each)
        ]
        if not level:
            return
    raise invalid(f"`{param}` is nested more than {_DEEPEST} levels deep. Flatten it.", param)
