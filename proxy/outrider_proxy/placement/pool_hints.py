"""The span that a model could have if its hosts had opted in, and what each of them lacks."""

from msgspec import structs

from outrider_proxy.estimate.workload import Workload
from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import Host, Pool
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.placement.layouts import Option
from outrider_proxy.placement.place import place

_NEVER_POOLS = "llama-cpp-python"
_NOTABLY_FASTER = 1.15


def hint(workload: Workload, fleet: Fleet, now: float, chosen: Option | None) -> str | None:
    """A sentence, if a span would place the model or make it notably faster."""
    if chosen and not chosen.fallback:
        return None
    hosts = {name: _opted_in(host) for name, host in fleet.hosts.items()}
    span = place(workload, structs.replace(fleet, hosts=hosts), now)
    if span is None or not span.layout.parts:
        return None
    if chosen and span.tokens_per_second < _NOTABLY_FASTER * chosen.tokens_per_second:
        return None
    parts = span.layout.all_parts(span.host)
    names = dict.fromkeys(each.host for each in parts)
    builds = [(each.host, fleet.hosts[each.host].build(each.layout.build)) for each in parts]
    needs = []
    if closed := [name for name in names if not fleet.hosts[name].reading.pool]:
        needs.append(f"the agent's --pool on {' and '.join(closed)}")
    if unable := dict.fromkeys(name for name, build in builds if build and not build.rpc_version):
        needs.append(f"`outrider engine install rpc` on {' and '.join(unable)}")
    versions = {name: build.rpc_version for name, build in builds if build and build.rpc_version}
    if len({build.rpc_version for _, build in builds if build} - {None}) > 1:
        found = ", ".join(f"{version} on {name}" for name, version in versions.items())
        needs.append(f"one version of the engine in place of several ({found})")
    if not needs:
        return None
    where = f"across {' and '.join(names)}" if len(names) > 1 else f"on both builds of {span.host}"
    speed = f"{figure(span.tokens_per_second)} tokens/s"
    return f"It would run {where} at about {speed}, with {', and '.join(needs)}."


def _opted_in(host: Host) -> Host:
    reading = host.reading
    builds = tuple(
        each if each.kind == _NEVER_POOLS else structs.replace(each, rpc_version="any")
        for each in reading.builds
    )
    pooled = structs.replace(reading, builds=builds, pool=reading.pool or Pool())
    return structs.replace(host, reading=pooled)
