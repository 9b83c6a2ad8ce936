"""Drives the stand-in llama-server (stand_in_server.py), for hardware and faults that CI lacks."""

import json
import shlex
import sys
from pathlib import Path

from tests.support.cluster import NO_AUTHORITIES, user
from tests.support.gpu.nvml import FakeNvidia
from tests.support.model_files import gguf

ROOT = Path(__file__).parents[2]


def script(**directions):
    """Messages that tell the stand-in how to answer. See `Reply` in stand_in_server.py."""
    return user(json.dumps(directions))


def words(count):
    """The stand-in's usual answer."""
    return "".join(f" w{index}" for index in range(count))


def projector(cluster):
    """Lets a model be sent images. Only the stand-in could load it."""
    path = cluster.models_dir / "lens.gguf"
    path.write_bytes(gguf(architecture="clip"))
    return str(path)


def write_program(path, *module_and_arguments):
    command = shlex.join([sys.executable, "-m", *module_and_arguments])
    path.write_text(f'#!/bin/sh\nPYTHONPATH={shlex.quote(str(ROOT))} exec {command} "$@"\n')
    path.chmod(0o755)


class StandInHost:
    """An agent whose engine is the stand-in, and whose cards, if any, are simulated."""

    def __init__(self, cluster, name, *arguments, cards=(), prefix=(), start=True, **behaviour):
        self.name = name
        self._directory = cluster.directory / f"{name}-stand-in"
        self._directory.mkdir()
        self._behaviour = {}
        self.behave(**behaviour)
        program = self._directory / "llama-server"
        write_program(program, "tests.support.stand_in_server", str(self._directory))
        if "--pool" in arguments:
            write_program(program.with_name("ggml-rpc-server"), "tests.support.stand_in_rpc_server")
        environment = dict(NO_AUTHORITIES)
        if cards:
            self.gpus = FakeNvidia(self._directory / "system", cards)
            environment |= self.gpus.environment | {"OUTRIDER_GPUS": None}
        self.arguments = ("--engine", f"llama-server={program}", *arguments)
        self.environment = environment
        if start:
            self.agent = cluster.start_agent(
                name, *self.arguments, environment=environment, prefix=prefix
            )

    def behave(self, **changes):
        """Engines read this as they go. See `Engine.behaviour` in stand_in_server.py."""
        self._behaviour |= changes
        scratch = self._directory / "behaviour.new"
        scratch.write_text(json.dumps(self._behaviour))
        scratch.replace(self._directory / "behaviour.json")

    def records(self, kind):
        """What its engines noted: "launch", "request" or "abandoned"."""
        path = self._directory / f"{kind}.jsonl"
        return (
            [json.loads(line) for line in path.read_text().split("\n")[:-1]]
            if path.exists()
            else []
        )
