"""Outrider, its peers and their engines: real processes on loopback."""

import contextlib
import itertools
import json
import os
import secrets
import signal
import socket
import tempfile
import time
import urllib.request
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from tests.support.cluster import OUTRIDER, Cluster, Daemon, until
from tests.support.paced_engine import Pacing
from tests.support.programs import TOOLS
from tests.support.smol import smol_gguf

MODEL = "m"
CHAT = "/v1/chat/completions"
PEERS = TOOLS / "peers"
_LITELLM_KEY = f"sk-{secrets.token_hex(32)}"
# It refuses to start without a key, and would fetch a price list from the internet.
_LITELLM = {"LITELLM_MASTER_KEY": _LITELLM_KEY, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))
_NGINX = """
# One process, which keeps its user. As root, nginx looks up the default user all the same.
user root; daemon off; master_process off; pid {home}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{
    access_log {home}/access.log;
    client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
    uwsgi_temp_path {home}; scgi_temp_path {home};
    client_body_buffer_size 1m;
    upstream engines {{ {method} {servers} keepalive 128; }}
    server {{
        listen 127.0.0.1:{port};
        location / {{
            proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection "";
            proxy_buffering off; proxy_read_timeout 600s;
        }}
    }}
}}
"""


@dataclass(frozen=True)
class Target:
    """Something that answers chats."""

    name: str
    url: str
    proxy: Sequence[int] = ()
    agents: Sequence[int] = ()
    cluster: Cluster | None = None
    key: str = "none"
    model: str = MODEL

    @property
    def headers(self) -> dict[str, str]:
        return {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"}


class Rig(contextlib.ExitStack):
    """Leaving it ends every process that it started."""

    def __enter__(self) -> Self:
        self.directory = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="bench-")))
        self._numbers = itertools.count()
        return self

    def cluster(self, *arguments: object, program: str = OUTRIDER) -> Cluster:
        """A proxy, with none of the tests' lenient settings."""
        cluster = Cluster(self.home("outrider"), program)
        cluster.environment = {
            name: value
            for name, value in cluster.environment.items()
            if not name.startswith("OUTRIDER_") or name == "OUTRIDER_GPUS"
        }
        self.callback(lambda: [each.stop() for each in reversed(cluster.daemons)])
        cluster.start_proxy(*arguments)
        return cluster

    def outrider(self, engines: Sequence[Pacing], slots: int, program: str = OUTRIDER) -> Target:
        """One agent for each stand-in engine. They never open the model's file."""
        cluster = self.cluster(program=program)
        for index, pacing in enumerate(engines):
            cluster.start_agent(f"host{index}", *pacing.engine_option(self.home("engine")))
        context = min(8192, 2**16 // slots)
        cluster.load_model(MODEL, smol_gguf(), len(engines), slots=slots, context=context)
        return as_target(cluster)

    def engines(self, engines: Sequence[Pacing], slots: int) -> list[str]:
        """Their addresses."""
        ports = [_free_port() for _ in engines]
        daemons = [
            self.start("engine", [*pacing.command(), "--port", port, "--parallel", slots])
            for pacing, port in zip(engines, ports, strict=True)
        ]
        for daemon, port in zip(daemons, ports, strict=True):
            daemon.until(lambda port=port: answers(Target("", f"http://127.0.0.1:{port}")))
        return [f"127.0.0.1:{port}" for port in ports]

    def twin(self, pid: int, **settings: object) -> str:
        """A real engine with the command and environment of an agent's, but on a TCP port."""
        engine, port = psutil.Process(pid), _free_port()
        *command, given = engine.cmdline()
        job = json.loads(given) | {"socket": "127.0.0.1"}
        job["settings"] |= {"port": port, **settings}
        daemon = self.start("engine", [*command, json.dumps(job)], engine.environ())
        daemon.until(lambda: answers(Target("", f"http://127.0.0.1:{port}")))
        return f"127.0.0.1:{port}"

    def nginx(
        self, name: str, engines: Sequence[str], method: str = "", weights: Sequence[int] = ()
    ) -> Target:
        home, port = self.home("nginx"), _free_port()
        pairs = itertools.zip_longest(engines, weights, fillvalue=1)
        servers = " ".join(f"server {address} weight={weight};" for address, weight in pairs)
        settings = _NGINX.format(home=home, port=port, servers=servers, method=method)
        (home / "nginx.conf").write_text(settings)
        return self._peer(name, port, [PEERS / "nginx/bin/nginx", "-c", home / "nginx.conf"])

    def smg(self, name: str, engines: Sequence[str], *options: str) -> Target:
        port = _free_port()
        command = [PEERS / "smg/bin/smg", "launch", "--host", "127.0.0.1", "--port", port]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", _free_port(), *options]
        # It routes by the name that the engines give their model.
        with _DIRECT.open(f"{_url(engines[0])}/v1/models", timeout=30) as listing:
            model = json.load(listing)["data"][0]["id"]
        return self._peer(name, port, [*command, "--worker-urls", *map(_url, engines)], model=model)

    def litellm(self, engines: Sequence[str]) -> Target:
        settings, port = self.home("litellm") / "config.yaml", _free_port()
        upstreams = (
            {"model": f"openai/{MODEL}", "api_base": f"{_url(each)}/v1", "api_key": "none"}
            for each in engines
        )
        listed = [{"model_name": MODEL, "litellm_params": each} for each in upstreams]
        settings.write_text(json.dumps({"model_list": listed}))
        command = [PEERS / "litellm/bin/litellm", "--config", settings]
        command += ["--host", "127.0.0.1", "--port", port]
        return self._peer("LiteLLM", port, command, key=_LITELLM_KEY)

    def home(self, name: str) -> Path:
        home = self.directory / f"{name}{next(self._numbers)}"
        home.mkdir()
        return home

    def start(
        self, name: str, argv: Sequence[object], environment: dict[str, str] | None = None
    ) -> Daemon:
        daemon = Daemon(name, self.home("log"), argv, environment or os.environ | _LITELLM)
        self.callback(daemon.stop, signal.SIGKILL)
        return daemon

    def _peer(self, name: str, port: int, argv: Sequence[object], **fields: str) -> Target:
        daemon = self.start("peer", argv)
        target = Target(name, f"http://127.0.0.1:{port}", [daemon.process.pid], **fields)
        daemon.until(lambda: answers(target))
        assert not psutil.Process(daemon.process.pid).children(), "their CPU would go uncounted"
        return target


def as_target(cluster: Cluster) -> Target:
    """With an API key, as any proxy that other hosts can call has."""
    agents = [each.process.pid for each in cluster.daemons if each is not cluster.proxy]
    key = cluster.admin("POST", "keys", body={"name": "bench"})["key"]
    return Target("Outrider", cluster.url, [cluster.proxy.process.pid], agents, cluster, key)


def cpu_seconds(pids: Sequence[int]) -> float:
    """User and system time of all their threads."""
    return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in pids)


def until_quiet(pids: Sequence[int]) -> None:
    def is_quiet() -> bool:
        before = cpu_seconds(pids)
        time.sleep(0.1)
        return cpu_seconds(pids) - before < 0.03

    until(is_quiet)


def resident_mib(pids: Sequence[int]) -> float:
    return sum(psutil.Process(pid).memory_info().rss for pid in pids) / 2**20


def peak_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def _url(address: str) -> str:
    return f"http://{address}"


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as trial:
        return trial.getsockname()[1]


def answers(target: Target) -> bool:
    body = {"model": target.model, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    request = urllib.request.Request(target.url + CHAT, json.dumps(body).encode(), target.headers)
    with contextlib.suppress(OSError), _DIRECT.open(request, timeout=30) as reply:
        return b"choices" in reply.read()
    return False
