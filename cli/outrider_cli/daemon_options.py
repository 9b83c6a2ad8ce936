"""The options of the proxy and the agent, and the settings that they make."""

import contextlib
import ipaddress
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from outrider_cli import attach_options
from outrider_cli.options import (
    DEFAULT_AGENT_PORT,
    DEFAULT_PORT,
    comma_list,
    data_dir,
    flag,
    group,
    redis,
)

if TYPE_CHECKING:
    from outrider_agent.link.dial import ProxyAddress
    from outrider_agent.settings import AgentSettings
    from outrider_proxy.app.settings import ProxySettings
    from outrider_proxy.http.keyless import Network

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _seconds(name: str, default: float, meaning: str) -> Callable[[Any], Any]:
    positive = click.FloatRange(min=0, max=1e9, min_open=True)
    return flag(name, type=positive, default=default, metavar="S", help=meaning)


def _count(name: str, default: int, meaning: str) -> Callable[[Any], Any]:
    return flag(name, type=click.IntRange(min=1), default=default, metavar="N", help=meaning)


def _gib(name: str, default: float | None, meaning: str) -> Callable[[Any], Any]:
    return flag(name, type=click.FloatRange(0, 1e6), default=default, metavar="N", help=meaning)


common = group(
    data_dir,
    flag("--log-level", type=click.Choice(["debug", "info", "warning", "error"]), default="info"),
)

proxy = group(
    flag("--host", metavar="ADDR", help="Where clients connect.  [default: 127.0.0.1]"),
    flag("--port", type=_PORT, default=DEFAULT_PORT, metavar="N"),
    flag("--agent-host", metavar="ADDR", help="Where agents connect.  [default: --host]"),
    flag("--agent-port", type=_PORT, default=DEFAULT_AGENT_PORT, metavar="N"),
    flag("--lan", is_flag=True, help="Open both ports to the network; make a first client key."),
    flag("--tls-cert", type=_FILE, metavar="FILE", help="Serve HTTPS with this chain, as PEM."),
    flag("--tls-key", type=_FILE, metavar="FILE", help="Its private key."),
    _count("--max-connections", 4096, "Clients' connections that may be open."),
    _count("--max-connections-per-address", 1024, "Those from one address."),
    _seconds("--header-seconds", 10, "How long a new connection may take to send its headers."),
    flag(
        "--keyless",
        multiple=True,
        metavar="CIDR",
        help="Clients at these addresses need no key, as 127.0.0.1 or 192.168.1.0/24; repeatable.",
    ),
    flag(
        "--keyless-manage",
        is_flag=True,
        help="Clients without a key may use Ollama's pull, create, copy and delete.",
    ),
    flag(
        "--allow-host",
        multiple=True,
        metavar="NAME",
        help="A name that clients without a key may call this proxy by; repeatable.",
    ),
    flag(
        "--allow-origin",
        multiple=True,
        metavar="ORIGIN",
        help="Web pages that may be clients: https://HOST, SCHEME://* or *; repeatable.",
    ),
    _count("--queue-length", 128, "Requests that may wait for one model."),
    _seconds("--queue-seconds", 600, "How long they may."),
    _seconds("--keep-alive-seconds", 10, "The silence after which a stream gets an empty event."),
    flag(
        "--responses-mib",
        type=click.IntRange(0, 2**20),
        default=256,
        metavar="N",
        help="Memory for stored responses; with 0, none is stored.",
    ),
    flag(
        "--responses-hours",
        type=click.FloatRange(0, 1e6),
        default=24,
        metavar="N",
        help="How long each is kept.",
    ),
    _seconds("--turn-seconds", 30, "How long a model waits before a busy one gives way to it."),
    _seconds("--silent-seconds", 3, "A host that has not reported for this long is frozen."),
    flag(
        "--degraded-below",
        type=click.FloatRange(0, 0.9),
        default=0.5,
        metavar="SHARE",
        help="A replica below this share of its usual speed is degraded; with 0, none is.",
    ),
    _seconds("--quarantine-seconds", 15, "The first quarantine after a failure."),
    _seconds("--settle-seconds", 60, "How long a replica stays before it moves to better GPUs."),
    _seconds("--drain-seconds", 80, "How long requests get to finish after SIGTERM."),
    redis,
    flag("--webhook", metavar="URL", help="Post every event to this URL, as JSON."),
)

agent = group(
    flag("--name", metavar="NAME", help="This host's name in the fleet.  [default: its hostname]"),
    flag(
        "--models-dir",
        multiple=True,
        type=click.Path(exists=True, file_okay=False, path_type=Path),
        metavar="DIR",
        help="A directory whose GGUF files may be served; repeatable.",
    ),
    attach_options.options,
    flag(
        "--engine",
        multiple=True,
        metavar="KIND[=PATH]",
        help="xllamacpp, llama-server or llama-cpp-python; repeatable.",
    ),
    flag("--engine-arg", multiple=True, metavar="ARG", help="For every engine; repeatable."),
    flag("--engine-env", multiple=True, metavar="NAME=VALUE", help="For every engine; repeatable."),
    flag("--gpus", metavar="ID,...", help="Use only these: PCI addresses, UUIDs, indices or none."),
    flag("--threads", type=click.IntRange(1, 1024), metavar="N", help="CPU threads per engine."),
    flag(
        "--reserve-mib",
        type=click.IntRange(0, 2**30),
        default=0,
        metavar="N",
        help="Memory to leave free on each GPU.",
    ),
    flag(
        "--max-gpus-per-replica",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Never split a model over more GPUs than this.",
    ),
    flag(
        "--max-ram-mib",
        type=click.IntRange(0, 2**30),
        metavar="N",
        help="The most RAM that replicas and parts may take together.",
    ),
    flag(
        "--pool", is_flag=True, help="Take part in models that span hosts, and trust those hosts."
    ),
    flag(
        "--pool-listen",
        metavar="ADDRESS:PORT",
        help="Where other pool hosts connect; give either or both.  [default: all, a free port]",
    ),
    _gib("--pool-cache-gib", 64, "Disk space for weights that other hosts sent; 0 for none."),
    _gib("--prompt-cache-gib", 8, "Disk space for saved prompt caches, encrypted; 0 for none."),
    flag(
        "--local-prompt-cache",
        is_flag=True,
        help="Neither send prompt caches to other hosts, nor take theirs.",
    ),
    _seconds("--probe-seconds", 20, "How often a replica is probed in its first 2 idle minutes."),
    _seconds("--frozen-seconds", 10, "The least silence after which an engine is killed."),
    _seconds("--stuck-load-seconds", 180, "How long a load may make no progress."),
    _gib("--store-gib", None, "The most disk space for downloaded models.  [default: no limit]"),
    _gib("--stage-gib", 64, "Disk space for the files of models that may move here; 0 for none."),
    _gib("--stage-floor-gib", 10, "Disk space that those files must leave free."),
    flag("--shared", is_flag=True, help="Give the GPUs back while another program uses one."),
    flag(
        "--shared-mib",
        type=click.IntRange(64, 2**30),
        default=1024,
        metavar="N",
        help="The rise in other programs' GPU memory that counts as use.",
    ),
    flag(
        "--shared-busy-percent",
        type=click.FloatRange(1, 100),
        default=25,
        metavar="N",
        help="The load that does.",
    ),
    _seconds("--shared-quiet-seconds", 120, "How long the GPUs must lie unused before it returns."),
)


def proxy_settings(given: dict[str, Any]) -> "ProxySettings":
    from outrider_proxy.api.responses.stored import StoreLimits
    from outrider_proxy.app.settings import ProxySettings
    from outrider_proxy.fleet.policy import Policy
    from outrider_proxy.http.connection_limits import ConnectionLimits
    from outrider_proxy.http.keyless import Keyless
    from outrider_proxy.http.tls import TlsFiles
    from outrider_proxy.routing.dispatcher import QueueLimits

    host = given["host"] or ("0.0.0.0" if given["lan"] else "127.0.0.1")
    certificate, key = given["tls_cert"], given["tls_key"]
    if bool(certificate) != bool(key):
        raise click.UsageError("HTTPS needs both --tls-cert and --tls-key.")
    return ProxySettings(
        data_dir=given["data_dir"],
        host=host,
        port=given["port"],
        agent_host=given["agent_host"] or host,
        agent_port=given["agent_port"],
        tls=TlsFiles(certificate.absolute(), key.absolute()) if certificate else None,
        connections=ConnectionLimits(
            given["max_connections"], given["max_connections_per_address"], given["header_seconds"]
        ),
        queue=QueueLimits(given["queue_length"], given["queue_seconds"]),
        policy=Policy(**{name: given[name] for name in Policy.__struct_fields__ if name in given}),
        responses=StoreLimits(given["responses_mib"], given["responses_hours"]),
        redis=given["redis"],
        drain_seconds=given["drain_seconds"],
        webhook=_checked_url(given["webhook"], "--webhook"),
        keep_alive_seconds=given["keep_alive_seconds"],
        allowed_origins=tuple(map(_checked_origin, _items(given["allow_origin"]))),
        keyless=Keyless(
            tuple(net for each in _items(given["keyless"]) for net in _networks(each)),
            tuple(map(_checked_host, _items(given["allow_host"]))),
            given["keyless_manage"],
        ),
    )


def _items(values: tuple[str, ...]) -> tuple[str, ...]:
    return comma_list(",".join(values))


def _networks(text: str) -> "list[Network]":
    texts = ("127.0.0.0/8", "::1") if text.lower() == "localhost" else (text,)
    try:
        return [ipaddress.ip_network(each, strict=False) for each in texts]
    except ValueError:
        message = f"{text!r} is no address. Write it as 127.0.0.1, 192.168.1.0/24 or localhost."
        raise click.BadParameter(message, param_hint="--keyless") from None


def _checked_host(text: str) -> str:
    """The host name alone, in lower case."""
    form = r"(?:https?://)?(?:([\w.-]+?)\.?|\[([0-9a-f:.]+)\])(?::\d+)?/?"
    if not (match := re.fullmatch(form, text.lower(), re.ASCII)):
        message = f"{text!r} is no host name. Write one such as host.docker.internal."
        raise click.BadParameter(message, param_hint="--allow-host")
    return match[1] or match[2]


def _checked_origin(text: str) -> str:
    """The origin as a browser sends it."""
    origin = re.sub(r"^(http://.+):80$|^(https://.+):443$", r"\1\2", text.lower().removesuffix("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://(\*|[\w.:\[\]-]+)", origin, re.ASCII):
        message = f"{text!r} is no origin. Write it as https://HOST[:PORT], with no path."
        raise click.BadParameter(message, param_hint="--allow-origin")
    return origin


def _checked_url(text: str | None, option: str) -> str | None:
    from yarl import URL

    with contextlib.suppress(ValueError):
        if not text or (URL(text).scheme in ("http", "https") and URL(text).host):
            return text
    raise click.BadParameter("give a whole URL, from http:// or https:// on.", param_hint=option)


def agent_settings(given: dict[str, Any]) -> "AgentSettings":
    from outrider_agent.engines import arguments
    from outrider_agent.engines.kinds import KINDS
    from outrider_agent.settings import AgentSettings, EngineChoice, Pooling, Sharing

    engines = []
    for kind, _, path in (each.partition("=") for each in given["engine"]):
        if kind not in KINDS:
            raise click.BadParameter(f"use one of {', '.join(KINDS)}.", param_hint="--engine")
        engines.append(EngineChoice(kind, Path(path).expanduser().absolute() if path else None))
    if mistake := arguments.mistake(given["engine_arg"], [each.kind for each in engines]):
        raise click.BadParameter(mistake, param_hint="--engine-arg")
    if not all("=" in each[1:] for each in given["engine_env"]):
        raise click.BadParameter("write it as NAME=VALUE.", param_hint="--engine-env")
    gpus = given["gpus"]
    return AgentSettings(
        data_dir=given["data_dir"],
        name=given["name"],
        models_dirs=tuple(each.absolute() for each in given["models_dir"]),
        engines=tuple(engines),
        engine_arguments=given["engine_arg"],
        engine_environment=dict(each.split("=", 1) for each in given["engine_env"]),
        gpus=None if gpus is None else () if gpus == "none" else comma_list(gpus),
        threads=given["threads"],
        reserve_mib=given["reserve_mib"],
        max_gpus_per_replica=given["max_gpus_per_replica"],
        probe_seconds=given["probe_seconds"],
        frozen_seconds=given["frozen_seconds"],
        stuck_load_seconds=given["stuck_load_seconds"],
        store_gib=given["store_gib"],
        stage_gib=given["stage_gib"],
        stage_floor_gib=given["stage_floor_gib"],
        attach=attach_options.servers(given),
        max_ram_mib=given["max_ram_mib"],
        prompt_cache_gib=given["prompt_cache_gib"],
        carries_prompts=not given["local_prompt_cache"],
        pooling=Pooling(
            given["pool"], _pool_address(given["pool_listen"]), given["pool_cache_gib"]
        ),
        sharing=Sharing(
            is_on=given["shared"],
            mib=given["shared_mib"],
            busy_percent=given["shared_busy_percent"],
            quiet_seconds=given["shared_quiet_seconds"],
        ),
    )


def _pool_address(text: str | None) -> tuple[str, int]:
    form = r"(?:\[([0-9a-fA-F:]+)\]|(\d+\.[\d.]+))?(?:(?:^|:)(\d{1,5}))?"
    with contextlib.suppress(ValueError):
        if (match := re.fullmatch(form, (text or "").strip())) and int(match[3] or 0) < 2**16:
            return str(ipaddress.ip_address(match[1] or match[2] or "0.0.0.0")), int(match[3] or 0)
    message = f"{text!r} is no address. Write it as 10.0.0.7:7402, 10.0.0.7 or 7402."
    raise click.BadParameter(message, param_hint="--pool-listen")


def proxy_addresses(text: str) -> "list[ProxyAddress]":
    from urllib.parse import urlsplit

    from outrider_agent.link.dial import ProxyAddress

    addresses = []
    for each in comma_list(text) or ("",):
        try:
            parts = urlsplit(f"//{each}")
            if not parts.hostname or parts.path:
                raise ValueError
            host = parts.hostname.encode("idna").decode()
            addresses.append(ProxyAddress(host, parts.port or DEFAULT_AGENT_PORT))
        except ValueError:
            raise click.BadParameter(f"{each!r} is not HOST:PORT.", param_hint="--join") from None
    return addresses
