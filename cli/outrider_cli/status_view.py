"""The status document, for people."""

from collections.abc import Iterator
from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table

from outrider_cli.tables import line, number, table

Json = dict[str, Any]

_EVENTS_SHOWN = 8
_HOST_HEADINGS = ("HOST", "STATE", "DEVICE", "FREE GIB", "GB/S", "RUNS")
_MODEL_HEADINGS = ("MODEL", "STATE", "HOST", "RUNS ON", "CONTEXT", "BUSY", "TOKENS/S", "1ST TOKEN")
_STYLES = {"critical": "bold red", "warning": "yellow", "notice": "cyan"}


def render(status: Json) -> RenderableType:
    hosts, models = status["hosts"], status["models"]
    sections: list[RenderableType] = [_verdict(status)]
    sections += map(_problem, status["problems"])
    if len(status["proxies"]) > 1:
        sections.append(table(("PROXY", "VERSION", "ROLE"), map(_proxy_row, status["proxies"])))
    else:
        sections.append(line(f"Outrider {status['proxies'][0]['version']}", "dim"))
    if hosts:
        sections.append(table(_HOST_HEADINGS, _host_rows(hosts, models)))
    sections.append(
        table(_MODEL_HEADINGS, _model_rows(models))
        if models
        else line("No models. Add one with `outrider model add NAME SOURCE`.")
    )
    if status["quarantines"]:
        sections.append(quarantines(status["quarantines"]))
    if events := status["events"][-_EVENTS_SHOWN:]:
        rows = [(each["time"][11:19], each["message"]) for each in events]
        sections.append(table(("UTC", "EVENT"), rows))
    return Group(*(part for section in sections for part in (section, "")))


def quarantines(found: list[Json]) -> RenderableType:
    def end(each: Json) -> str:
        return "when lifted" if each["banned"] else each["until"] or "after a test under load"

    rows = [(each["id"], each["place"], end(each), each["reason"]) for each in found]
    return table(("QUARANTINE", "OF", "ENDS", "BECAUSE"), rows)


def _verdict(status: Json) -> RenderableType:
    if count := sum(each["severity"] != "notice" for each in status["problems"]):
        worst = status["problems"][0]["severity"]
        return line(f"{count} problem{'s' * (count > 1)}", f"bold {_STYLES[worst]}")
    if any(host["state"] == "reconnecting" for host in status["hosts"]):
        return line("Waiting for hosts to reconnect.", "bold")
    if all(host["state"] == "offline" for host in status["hosts"]):
        return line("No host is connected. Start one with `outrider agent`.", "bold")
    return line("All is well.", "bold green")


def _problem(problem: Json) -> RenderableType:
    shown = Table.grid(padding=(0, 2))
    shown.add_column(min_width=len("critical"))
    shown.add_column(overflow="fold")
    severity = problem["severity"]
    shown.add_row(line(severity, _STYLES[severity]), line(problem["what"]))
    for label, text in (("done", problem["done"]), ("to do", problem["todo"])):
        if text:
            shown.add_row(line(label, "dim"), line(text))
    return shown


def _proxy_row(proxy: Json) -> tuple[object, ...]:
    role = "stopping" if proxy["stopping"] else "schedules" if proxy["leading"] else "serves"
    return proxy["name"], proxy["version"], role


def _host_rows(hosts: list[Json], models: list[Json]) -> Iterator[tuple[object, ...]]:
    replicas = [(model["name"], each) for model in models for each in model["replicas"]]
    for host in hosts:
        here = [(name, each) for name, each in replicas if each["host"] == host["name"]]
        on_cpu = (name for name, each in replicas if _is_on_cpu(each, host["name"]))
        free = _free(host["ram_free_mib"], host["ram_total_mib"])
        bandwidth = number(host["cpu_bandwidth_gbps"])
        yield host["name"], _host_state(host), host["cpu_name"], free, bandwidth, ", ".join(on_cpu)
        for each in host["devices"]:
            bandwidth = number(each["measured_bandwidth_gbps"])
            free = _free(each["free_mib"], each["total_mib"])
            runs = ", ".join(tenant["model"] for tenant in each["tenants"])
            yield f"  {each['id']}", each["state"], each["name"], free, bandwidth, runs
        for each in host.get("attached", ()):
            state = "lost" if each["problem"] else "healthy"
            kind = " ".join(filter(None, (each["kind"], each["version"])))
            runs = ", ".join(name for name, r in here if r["attached"] == each["url"])
            yield f"  {each['url']}", state, kind or None, None, None, runs


def _host_state(host: Json) -> str:
    state: str = host["state"]
    if drain := host.get("drain"):
        return drain if state == "draining" else f"{state}, drained"
    return state


def _is_on_cpu(replica: Json, host: str) -> bool:
    if len(parts := replica.get("parts", ())) > 1:
        return any(each["host"] == host and each["cpu_layers"] for each in parts)
    return replica["host"] == host and replica["offload"] != "gpu" and not replica.get("attached")


def _model_rows(models: list[Json]) -> Iterator[tuple[object, ...]]:
    for model in models:
        name = model["name"] + (f" ({model['queued']} queued)" if model["queued"] else "")
        seconds = model["traffic"]["first_token_seconds"]
        wait = None if seconds is None else f"{seconds:.2f} s"
        if base := model.get("base"):
            yield name, "variant", None, base, model["context"], None, None, wait
        elif not model["replicas"]:
            yield name, "not loaded", None, None, model["context"], None, None, wait
        for each in model["replicas"]:
            state = each["state"] if each["health"] == "healthy" else each["health"]
            if each["total_bytes"]:
                state += f" {each['done_bytes'] / each['total_bytes']:.0%}"
            busy, speed = f"{each['active']}/{each['slots']}", number(each["tokens_per_second"])
            parts = each.get("parts", ())
            where = _part(parts[0]) if len(parts) > 1 else each["where"]
            yield name, state, each["host"], where, each["context"], busy, speed, wait
            for part in parts[1:]:
                yield "  part", part["state"], part["host"], _part(part), "", "", "", ""


def _part(part: Json) -> str:
    devices = [f"GPU {each}" for each in part["devices"]] + ["the CPU"] * bool(part["cpu_layers"])
    return f"{' + '.join(devices)}, {part['layers']} layers"


def _free(free: int | None, total: int | None) -> str | None:
    if total is None:
        return None
    return f"{'?' if free is None else format(free / 1024, '.1f')} of {total / 1024:.1f}"
