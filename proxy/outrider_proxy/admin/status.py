"""The document behind `outrider status --json`. docs/admin-api.md describes it."""

from collections.abc import Mapping, Sequence

import msgspec
from msgspec import structs

from outrider_proxy.admin.card_names import events_with_card_names, with_card_names
from outrider_proxy.admin.gpu_memory import other_mib, tenants
from outrider_proxy.admin.problem import Problem
from outrider_proxy.admin.problems import find_problems
from outrider_proxy.admin.recent_requests import RecentRequests
from outrider_proxy.control.webhook import describe_event
from outrider_proxy.fleet.attached import AttachedServer
from outrider_proxy.fleet.file_holders import file_ids, holders
from outrider_proxy.fleet.hosts import Device, Host
from outrider_proxy.fleet.measurements import CPU, Quarantine, throughput_key
from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.parts import ShownPart, shown_parts
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.fleet.snapshot import Demand, Fleet
from outrider_proxy.fleet.urls import without_secrets
from outrider_proxy.health import states
from outrider_proxy.health.degradation import baseline_key
from outrider_proxy.placement.sizing import pooling_of
from outrider_proxy.scheduling.actions import Wait
from outrider_proxy.store.state import Event
from outrider_proxy.timestamps import timestamp

Json = dict[str, object]

# The fields of an agent's report that are public. One that is added to the link is not.
_HOST_FIELDS = (
    "cpu_name cpu_threads cpu_percent ram_total_mib ram_free_mib disk_free_mib reserve_mib "
    "max_gpus_per_replica problems max_ram_mib stage_room_mib shared withdrawn"
)
_DEVICE_FIELDS = (
    "id name vendor uuid total_mib free_mib integrated virtual_slice driver_version architecture "
    "peak_bandwidth_gbps fault undriven resting"
)
_BUILD_FIELDS = "id kind version backend devices max_slots rpc_version"


def describe_fleet(
    fleet: Fleet,
    waits: Mapping[str, Wait],
    events: Sequence[Event],
    recent_requests: RecentRequests,
    now: float,
    store_problems: Sequence[Problem] = (),
    with_variants: Mapping[str, Model] | None = None,
) -> Json:
    models = with_variants or fleet.models
    quarantines = states.quarantines(fleet, now)
    problems = find_problems(fleet, waits, events, now, store_problems)
    return {
        "time": timestamp(now),
        "problems": problems,
        "hosts": [
            _host(fleet, fleet.hosts[name], [each for each in quarantines if each.host == name])
            for name in sorted(fleet.hosts)
        ],
        "quarantines": [_quarantine(quarantine, now) for quarantine in quarantines],
        "models": [
            describe_model(fleet, models[name], waits, recent_requests) for name in sorted(models)
        ],
        "events": [describe_event(each) for each in events_with_card_names(events, fleet.hosts)],
    }


def describe_model(
    fleet: Fleet, model: Model, waits: Mapping[str, Wait], recent_requests: RecentRequests
) -> Json:
    # A variant shows only its own settings, and has its base's files but no replicas.
    context, embeds = model.context, pooling_of(model) is not None
    longest_context = model.longest_context
    model = structs.replace(model, settings=model.own) if model.own else model
    source = without_secrets(model.settings.source)
    projector = model.settings.projector and without_secrets(model.settings.projector)
    draft = model.settings.draft and without_secrets(model.settings.draft)
    adapters = [without_secrets(each) for each in model.settings.adapters]
    manifest, wait = model.manifest, waits.get(model.served_by)
    files = manifest.files if manifest else ()
    return {
        "name": model.name,
        "source": source,
        "base": model.base,
        "settings": structs.asdict(model.settings)
        | {"source": source, "projector": projector, "adapters": adapters, "draft": draft},
        "revision": (manifest.revision or None) if manifest else None,
        "files": [{"name": f.name, "size": f.size, "sha256": f.sha256 or None} for f in files],
        "held_by": sorted(host.name for host in holders(file_ids(manifest), fleet.hosts.values())),
        "context": context,
        "suspended_replicas": model.suspended_replicas,
        "queued": fleet.demand.get(model.name, Demand()).waiting,
        "problem": with_card_names(wait.reason, fleet.hosts, None) if wait else None,
        "embeds": embeds,
        "sees": model.header is not None and model.header.projector is not None,
        "longest_context": longest_context or None,
        "traffic": recent_requests.summary(model.name),
        "replicas": [
            _replica(fleet, model, each) for each in fleet.replicas_by_model.get(model.name, ())
        ],
    }


def _quarantine(quarantine: Quarantine, now: float) -> Json:
    return {
        "id": quarantine.key,
        "place": quarantine.describe(),
        "host": quarantine.host,
        "model": quarantine.model,
        "engine": quarantine.build,
        "devices": quarantine.devices,
        "cause": quarantine.kind,
        "reason": quarantine.reason,
        "since": timestamp(quarantine.since),
        "until": timestamp(quarantine.until)
        if quarantine.until > now and not quarantine.banned
        else None,
        "banned": quarantine.banned,
        "count": quarantine.count,
    }


def _host(fleet: Fleet, host: Host, quarantines: list[Quarantine]) -> Json:
    readings = _fields(host.reading, _HOST_FIELDS)
    readings["builds"] = tuple(_fields(each, _BUILD_FIELDS) for each in host.reading.builds)
    pool = host.reading.pool
    readings |= {"pool": pool is not None, "paths": pool.paths if pool else ()}
    if not host.reported_at:
        readings = {
            key: () if isinstance(value, tuple) else None for key, value in readings.items()
        }
    return {
        "name": host.name,
        "state": states.of_host(fleet, host, quarantines),
        "drain": states.of_drain(fleet, host),
        "leaving": host.leaving,
        "version": host.version or None,
        "reported_at": timestamp(host.reported_at) if host.reported_at else None,
        **readings,
        "attached": [_server(each) for each in host.reading.attached if not host.is_away],
        "cpu_bandwidth_gbps": _bandwidth(fleet, host, CPU),
        "devices": [_device(fleet, host, each, quarantines) for each in host.reading.devices],
    }


def _server(server: AttachedServer) -> Json:
    told = {name: getattr(server, name) or None for name in ("url", "kind", "version", "problem")}
    models = [
        {"name": each.name, "loaded": each.is_loaded}
        | {name: getattr(each, name) or None for name in ("context", "gpu_mib", "ram_mib")}
        for each in server.models
    ]
    return told | {"models": models}


def _device(fleet: Fleet, host: Host, device: Device, quarantines: list[Quarantine]) -> Json:
    ours = tenants(device, fleet.replicas_by_host.get(host.name, ()))
    return _fields(device, _DEVICE_FIELDS) | {
        "sensors": msgspec.to_builtins(device.sensors, str_keys=True),
        "tenants": ours,
        "other_mib": other_mib(device, ours),
        "state": states.of_device(fleet, host, device, quarantines),
        "reading_age_seconds": round(device.reading_age_seconds, 1),
        "measured_bandwidth_gbps": _bandwidth(fleet, host, device.id),
    }


def _bandwidth(fleet: Fleet, host: Host, part: str) -> float | None:
    found = fleet.measurements.throughputs.get(throughput_key(host.name, part))
    return _rounded(found.bandwidth_gbps if found else None)


def _replica(fleet: Fleet, model: Model, replica: Replica) -> Json:
    host = fleet.hosts[replica.host]
    baseline = fleet.measurements.baselines.get(baseline_key(model.files_id, host, replica))
    spec, status = replica.spec, replica.status
    # The fields beside `parts` are about the host that takes the requests.
    layout = spec.layout.by_host(host.name)[host.name]
    remote = fleet.parts_of(replica)
    here = [each.status for each in (replica, *remote) if each.host == host.name]
    measured = {device: mib for each in here for device, mib in each.measured_mib.items()}
    allocated = {device: mib for each in here for device, mib in each.allocated_mib.items()}
    server = host.server(layout.build)
    return {
        "id": replica.id,
        "host": replica.host,
        "devices": layout.devices,
        "parts": [
            _part(each, [replica, *remote], fleet.hosts.get(each.host))
            for each in shown_parts(host.name, spec.layout, fleet.hosts)
        ],
        "state": status.state if replica.wanted or status.state == "failed" else "stopping",
        "health": states.of_replica(host, replica),
        "problem": status.failure.message if status.failure else replica.degraded or None,
        "replaces": spec.replaces or None,
        "baseline_tokens_per_second": _rounded(baseline.speed if baseline else None),
        "pid": status.pid,
        "attached": spec.attached and spec.attached.url,
        "continues": status.attached.continues if spec.attached else None,
        "other_requests": status.attached.other_requests if spec.attached else None,
        "tokens_per_second": _rounded(status.tokens_per_second),
        "prompt_tokens_per_second": _rounded(status.prompt_tokens_per_second),
        "probes_postponed": status.postponed is not None,
        "active": status.active,
        "context": replica.context or None,
        "slots": spec.config.slots,
        "engine": server.kind if server else layout.build,
        "offload": replica.offload,
        "where": replica.where,
        "flash_attention": spec.config.flash_attention and not status.without_flash_attention,
        "cpu_layers": layout.cpu_layers,
        "cpu_expert_layers": layout.cpu_expert_layers,
        "device_layers": [share.layers for share in layout.shares],
        "planned_mib": [share.total_mib for share in layout.shares],
        "measured_mib": [measured.get(device) for device in layout.devices],
        "allocated_mib": [allocated.get(device) for device in layout.devices],
        "done_bytes": status.done_bytes if status.total_bytes else None,
        "total_bytes": status.total_bytes or None,
        "outdated": spec.model_digest != model.digest,
        "reason": spec.reason,
    }


def _part(shown: ShownPart, running: Sequence[Replica], host: Host | None) -> Json:
    status = next((each.status for each in running if each.host == shown.host), None)
    absent = "offline" if host and host.state == "offline" else "lost"
    state = {"state": status.state if status else absent, "pid": status and status.pid}
    return structs.asdict(shown) | state


def _fields(record: object, names: str) -> Json:
    return {name: getattr(record, name) for name in names.split()}


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 2)
