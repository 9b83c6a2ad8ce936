"""What a drain would cost: the models that no other host can serve."""

from itertools import islice

from msgspec import structs

from outrider_proxy.fleet.models import Model
from outrider_proxy.fleet.offers import offers
from outrider_proxy.fleet.snapshot import Fleet
from outrider_proxy.health.degradation import Fitness, fitness
from outrider_proxy.placement import sizing
from outrider_proxy.placement.place import place

# Most models fit on nearly any host, so a few are tried before the whole fleet is.
_HOSTS_TRIED_FIRST = 2


def depends_on(model: Model, host: str, fleet: Fleet, now: float) -> bool:
    """Whether the model can be served with this host, and not without it."""
    replicas = fleet.replicas_by_model.get(model.name, ())
    here = [r for r in replicas if r.wanted and host in r.spec.layout.hosts(r.host)]
    if any(
        fleet.hosts[each.host].state == "healthy"
        and fitness(fleet.hosts[each.host], each) != Fitness.UNFIT
        for each in replicas
        if each not in here
    ):
        return False
    others = (each for each in fleet.hosts.values() if each.state == "healthy")
    few = islice((each for each in others if each.name != host), _HOSTS_TRIED_FIRST)
    sample = structs.replace(fleet, hosts={each.name: each for each in few}, replicas={}, parts={})
    if _has_a_place(model, sample, now):
        return False
    drained = structs.replace(fleet.hosts[host], state="draining")
    without = structs.replace(fleet, hosts={**fleet.hosts, host: drained})
    return not _has_a_place(model, without, now) and (bool(here) or _has_a_place(model, fleet, now))


def _has_a_place(model: Model, fleet: Fleet, now: float) -> bool:
    """Whether it would fit anywhere once its turn came, with other models unloaded."""
    if any(each.host.state == "healthy" for each in offers(model.settings, fleet.hosts)):
        return True
    if model.settings.is_attached or model.header is None:
        return False
    context = sizing.choose_context(model, fleet, now)
    workload = sizing.workload_of(model, context, model.settings.slots or 1)
    return place(workload, fleet, now, gone=fleet.replicas.keys()) is not None
