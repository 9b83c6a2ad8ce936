"""A chat client that is light on the machine, and refuses any answer that is not whole."""

import random
import socket
import time
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from bench.speed.rig import CHAT, MODEL, Target

Json = dict[str, Any]

_WORDS = ("time", "year", "way", "day", "man", "thing", "world", "life", "hand", "part", "child")


@dataclass
class Streamed:
    # When each piece of text came, on the monotonic clock.
    arrivals: list[float] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    usage: Json | None = None

    def add(self, event: Json) -> None:
        self.usage = event.get("usage") or self.usage
        if text := "".join(each["delta"].get("content") or "" for each in event["choices"]):
            self.arrivals.append(time.monotonic())
            self.pieces.append(text)


def session(connector: aiohttp.BaseConnector | None = None) -> aiohttp.ClientSession:
    connector = connector or aiohttp.TCPConnector(limit=0)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=900))


def filler(chance: random.Random, words: int) -> str:
    """Each word is one token, to the stand-in and to the real model."""
    return " ".join(chance.choices(_WORDS, k=words))


def chat(text: str, **fields: object) -> Json:
    return {"model": MODEL, "messages": [{"role": "user", "content": text}], **fields}


def post(client: aiohttp.ClientSession, target: Target, body: Json, path: str = CHAT) -> Any:
    data = msgspec.json.encode(body)
    return client.post(target.url + path, data=data, headers=target.headers)


async def ask(client: aiohttp.ClientSession, target: Target, body: Json) -> Json:
    async with post(client, target, body) as response:
        content = await response.read()
    assert response.status == 200, (target.name, content)
    return msgspec.json.decode(content)


async def stream(client: aiohttp.ClientSession, target: Target, body: Json) -> Streamed:
    streamed, rest, is_done = Streamed(), b"", False
    async with post(client, target, body | {"stream": True}) as response:
        assert response.status == 200, (target.name, await response.read())
        async for received in response.content.iter_any():
            *events, rest = (rest + received).split(b"\n\n")
            for event in events:
                is_done = event == b"data: [DONE]"
                if not is_done:
                    streamed.add(msgspec.json.decode(event.removeprefix(b"data: ")))
    assert is_done, (target.name, "the stream was cut short")
    return streamed


def never_reading(target: Target, body: Json) -> socket.socket:
    """A connection that has sent its request."""
    connection, data = socket.socket(), msgspec.json.encode(body)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.connect(("127.0.0.1", int(target.url.rpartition(":")[2])))
    headers = target.headers | {"Host": "127.0.0.1", "Content-Length": len(data)}
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    connection.sendall(f"POST {CHAT} HTTP/1.1\r\n{lines}\r\n".encode() + data)
    return connection
