"""Why a placement was chosen and the other hosts were not, in words and numbers."""

from msgspec import Struct

from outrider_proxy.estimate import gpu_ratings
from outrider_proxy.estimate.workload import Workload
from outrider_proxy.figures import figure
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.placement import last_resorts, place, split
from outrider_proxy.placement.candidates import Candidate, CandidateFinder, UsableGpu
from outrider_proxy.placement.layouts import LayoutFinder, Option
from outrider_proxy.placement.speeds import Speeds, speed_class

# At most this many hosts get a reason: each costs a placement, which blocks the proxy.
MOST_EXPLAINED = 100
_MOST_PATHS = 3


class Rejection(Struct, frozen=True):
    host: str
    reason: str
    # What the host could have done, if anything.
    option: Option | None = None


def why_chosen(workload: Workload, fleet: Fleet, now: float, option: Option) -> str:
    if option.suspect:
        fleet = last_resorts.trusting_suspects(fleet, now)
    slow = last_resorts.slow_places(workload.model.name, fleet, now)
    if overridden := last_resorts.applying(slow, workload.model.name, option):
        fleet = last_resorts.without_quarantines(fleet, slow)
    candidate = CandidateFinder(workload, fleet, now).candidate(fleet.hosts[option.host])
    layout = option.layout
    if layout.parts:
        fit = _span_fit(option)
    elif layout.shares:
        uses = zip(layout.shares, option.free_mib, strict=True)
        fit = " + ".join(f"{share.total_mib:,} of {free:,}" for share, free in uses) + " MiB free"
    else:
        fit = f"{layout.ram_mib:,} of {candidate.ram_free:,.0f} MiB of free RAM"
    parts = [f"takes {fit}", _speed(option)]
    if pins := workload.model.settings.on:
        parts.append(f"the model is pinned to {', '.join(pins)}")
    if not option.measured:
        parts += [
            f"{each.device.name!r} is not a known card, so its speed is a guess"
            for each in _gpus_of(candidate, option)
            if gpu_ratings.is_guess(each.rating)
        ]
    if overridden:
        parts.append("the place is in quarantine for slowness, but no other is as fast")
    if option.suspect:
        parts.append("the card is suspect, but all else is a fallback")
    if option.tight:
        parts.append("a near thing, tried because the estimate may err high")
    if layout.parts:
        parts += _why_span(workload, fleet, option)
    elif option.fallback:
        parts.append(f"a fallback, as {_gpu_shortfall(workload, candidate)}")
    elif option.gpus > 1 and workload.model.settings.prefer == "fewest-gpus":
        parts.append(_why_not_fewer(workload, candidate, option))
    return _with_notes(parts, candidate)


def rejections(
    workload: Workload, fleet: Fleet, now: float, chosen: Option | None, most: int = MOST_EXPLAINED
) -> list[Rejection]:
    """Why each other host was not chosen, for the `most` likeliest among them."""
    finder, speeds = CandidateFinder(workload, fleet, now), Speeds(workload, fleet.measurements)
    taken = chosen.hosts if chosen else ()
    others = (each for each in fleet.hosts.values() if each.name not in taken)
    pinned = {pin.partition(":")[0] for pin in workload.model.settings.on}
    likeliest = sorted(others, key=lambda each: (each.name not in pinned, each.state != "healthy"))
    explained, found = {each.name for each in likeliest[:most]}, []
    for host in (each for each in fleet.hosts.values() if each.name in explained):
        candidate = finder.candidate(host)
        option = place.best_among(speeds, [candidate])
        if option and chosen:
            parts = [_why_worse(workload, candidate, option, chosen)]
        else:
            parts = _why_impossible(speeds, candidate)
        parts += _why_no_part(fleet, host, chosen)
        found.append(Rejection(host.name, _with_notes(parts, candidate), option))
    return found


def _span_fit(option: Option) -> str:
    free, fits = iter(option.free_mib), []
    for part in option.layout.all_parts(option.host):
        sizes = [f"{share.total_mib:,} of {next(free):,} MiB free" for share in part.layout.shares]
        sizes += [f"{part.layout.ram_mib:,} MiB of RAM"] * bool(part.layout.cpu_layers)
        fits.append(f"{' + '.join(sizes)} for {part.layout.layers} layers on {part.host}")
    return ", and ".join(fits)


def _why_span(workload: Workload, fleet: Fleet, option: Option) -> list[str]:
    if len(option.hosts) == 1:
        return ["it runs under two builds, as no one build drives these cards"]
    main, paths = fleet.hosts[option.host], []
    for host in (fleet.hosts[name] for name in sorted(option.hosts - {option.host})):
        path = main.path_to(host)
        how = ", through the proxy" if path.relayed else ""
        how = how if main.measured_path_to(host) else ", not measured"
        paths.append(
            f"{figure(path.round_trip_ms)} ms and {path.mbps:,.0f} Mbit/s to {host.name}{how}"
        )
    settings = workload.model.settings
    fast = " at the speed asked for" if settings.min_speed or settings.min_prompt_speed else ""
    return [
        f"it spans hosts, as no one host holds it{' on GPUs' * bool(option.gpus)}{fast}",
        f"the network takes {figure(1000 * option.network_seconds)} ms of each token's "
        f"{1000 / option.tokens_per_second:,.0f} ({' and '.join(paths)})",
    ]


def _why_no_part(fleet: Fleet, host: Host, chosen: Option | None) -> list[str]:
    """What keeps a pool host out of the chosen span, or out of any, apart from room and speed."""
    if not host.reading.pool or host.state != "healthy":
        return []
    if chosen and chosen.tier[0] == 0:
        return []
    versions = {each.rpc_version for each in host.reading.builds if each.rpc_version}
    if not versions:
        return ["none of its engines can hold a part: see `outrider engine install rpc`"]
    if chosen and chosen.layout.parts:
        main = fleet.hosts[chosen.host]
        if (build := main.build(chosen.layout.build)) and build.rpc_version not in versions:
            return [f"its engine's version is not {build.rpc_version}, which {main.name} has"]
        problem = main.path_to(host).problem
        return [f"{main.name} cannot reach it: {problem}"] if problem else []
    broken = [each for each in host.reading.pool.paths if each.problem]
    return [f"it cannot reach {each.host}: {each.problem}" for each in broken[:_MOST_PATHS]]


def _with_notes(parts: list[str], candidate: Candidate) -> str:
    return "; ".join(dict.fromkeys(parts + candidate.notes))


def _gpus_of(candidate: Candidate, option: Option) -> list[UsableGpu]:
    by_id = {build.id: gpus for build, gpus in candidate.gpus_by_build}
    return [g for g in by_id.get(option.layout.build, ()) if g.device.id in option.layout.devices]


def _why_not_fewer(workload: Workload, candidate: Candidate, option: Option) -> str:
    settings, fewer = workload.model.settings, option.gpus - 1
    overhead = next((each.overhead for each in _gpus_of(candidate, option)), 0)
    need = split.least_total(workload.whole, fewer) + fewer * overhead
    fast = " at the speed asked for" if settings.min_speed or settings.min_prompt_speed else ""
    return f"on {_count(fewer)} it needs {need:,.0f} MiB, which no host offers{fast}"


def _why_worse(workload: Workload, candidate: Candidate, option: Option, chosen: Option) -> str:
    fewest = workload.model.settings.prefer == "fewest-gpus" and not option.fallback
    if option.fallback and not chosen.fallback:
        where = f"{option.layout.describe()} ({_speed(option)})"
        return f"would run on {where}, as {_gpu_shortfall(workload, candidate)}"
    if fewest and option.gpus > chosen.gpus:
        return f"needs {option.gpus} GPUs; {chosen.host} needs {chosen.gpus}"
    if fewest and option.tight and not chosen.tight:
        return f"may just miss with {sum(option.free_mib):,} MiB free; {chosen.host} has room"
    if option.siblings_on_host > chosen.siblings_on_host:
        return f"already runs {option.siblings_on_host} of its replicas; {chosen.host} has fewer"
    if option.siblings_on_devices > chosen.siblings_on_devices:
        return f"would share a device with {option.siblings_on_devices} of its replicas"
    speed, best = option.tokens_per_second, chosen.tokens_per_second
    if speed_class(speed) < speed_class(best):
        return f"{_speed(option)}; {chosen.host} gives {figure(best)}"
    same = f"{_speed(option)} against {figure(best)} on {chosen.host}"
    if option.gpus > chosen.gpus:
        return f"{same}, but needs {option.gpus} GPUs for it"
    if option.tight and not chosen.tight:
        return f"{same}, but may just miss with {sum(option.free_mib):,} MiB free"
    if chosen.has_files and not option.has_files:
        return f"{same}, which already has the files"
    if option.spare_mib == chosen.spare_mib:
        return f"{same}, which is as good"
    return f"{same}, which leaves {chosen.spare_mib:,} MiB spare to its {option.spare_mib:,}"


def _why_impossible(speeds: Speeds, candidate: Candidate) -> list[str]:
    workload, settings = speeds.workload, speeds.workload.model.settings
    finder = LayoutFinder(speeds, candidate)
    if slow := [*finder.whole_on_any_number(), *finder.fallbacks()]:
        generating = [each for each in slow if each.tokens_per_second >= (settings.min_speed or 0)]
        if not generating:
            fastest = max(slow, key=lambda each: each.tokens_per_second)
            return [f"at best {_speed(fastest)}, below --min-speed {settings.min_speed:g}"]
        reading = max(each.prompt_tokens_per_second for each in generating)
        least = settings.min_prompt_speed or 0
        return [f"at best {reading:,.0f} prompt tokens/s, below --min-prompt-speed {least:g}"]
    parts = [_gpu_shortfall(workload, candidate)] if candidate.gpus_by_build else []
    ram = workload.ram_mib(workload.whole.layers)
    if settings.gpu_only and candidate.cpu_builds:
        parts.append("--gpu-only forbids the CPU")
    elif candidate.cpu_builds and ram > candidate.ram_free:
        parts.append(
            f"on the CPU it needs {ram:,.0f} MiB of RAM and "
            f"{max(candidate.ram_free, 0):,.0f} are free, "
            f"{ram - max(candidate.ram_free, 0):,.0f} short"
        )
    return parts or ([] if candidate.notes else ["it has no device that the model may use"])


def _gpu_shortfall(workload: Workload, candidate: Candidate) -> str:
    if not candidate.gpus_by_build:
        return "the host has no usable GPU"
    if candidate.ram_free < workload.base_ram_mib:
        return (
            f"it needs {workload.base_ram_mib:,.0f} MiB of RAM beside the GPU's memory, "
            f"and {max(candidate.ram_free, 0):,.0f} are free"
        )

    def sizes(group: list[UsableGpu]) -> tuple[float, float]:
        need = split.least_total(workload.whole, len(group)) + sum(each.overhead for each in group)
        return round(need), round(sum(max(each.free, 0) for each in group))

    groups = [
        group for _, gpus in candidate.gpus_by_build for group in _groups(workload, candidate, gpus)
    ]
    group = min(groups, key=lambda each: (each[0].weak, sizes(each)[0] - sizes(each)[1]))
    need, free = sizes(group)
    text = f"it needs {need:,} MiB on {_count(len(group))} with {free:,} free"
    if need > free:
        return f"{text}, {need - free:,} short{_why_no_more(candidate, group)}"
    if group[0].weak:
        gbps = group[0].rating.bandwidth_gbps
        return f"its GPU is an integrated one of {gbps:.0f} GB/s, little faster than the CPU"
    if closed := [each for each in candidate.quarantines if len(each.devices or ()) > 1]:
        return f"{text}, but {closed[0].reason}"
    settings = workload.model.settings
    slow = ", or not fast enough" if settings.min_speed or settings.min_prompt_speed else ""
    return f"{text}, but whole layers do not fit card by card{slow}"


def _groups(
    workload: Workload, candidate: Candidate, gpus: list[UsableGpu]
) -> list[list[UsableGpu]]:
    """The groups worth explaining: each integrated GPU, and as many other cards as help."""
    groups = [[each] for each in gpus if each.device.integrated]
    discrete = sorted((gpu for gpu in gpus if not gpu.device.integrated), key=lambda gpu: -gpu.room)
    helpful = [gpu for gpu in discrete if gpu.room > workload.whole.compute_other] or discrete[:1]
    return [*groups, helpful[: candidate.gpu_limit]] if helpful else groups


def _why_no_more(candidate: Candidate, group: list[UsableGpu]) -> str:
    same_build = next(gpus for _, gpus in candidate.gpus_by_build if group[0] in gpus)
    if len(group) == candidate.host.reading.max_gpus_per_replica and len(same_build) > len(group):
        return f" (the host allows {len(group)} per replica)"
    usable = {each.device.id for _, gpus in candidate.gpus_by_build for each in gpus}
    return " (a split stays within one backend)" if len(usable) > len(same_build) else ""


def _speed(option: Option) -> str:
    how = "measured" if option.measured else "expected"
    return f"{figure(option.tokens_per_second)} tokens/s {how}"


def _count(gpus: int) -> str:
    return "1 GPU" if gpus == 1 else f"{gpus} GPUs"
