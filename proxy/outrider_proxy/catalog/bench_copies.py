"""The temporary copies of a model that `outrider bench` measures, one for each draft.

The model itself is never written, so its clients never meet a setting that is on trial.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import NoReturn

from msgspec import structs

from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.errors import ApiError
from outrider_proxy.estimate.speculation import has_prediction_layers
from outrider_proxy.fleet.bench import BenchLease, copy_name
from outrider_proxy.fleet.hosts import Host
from outrider_proxy.fleet.models import Model, ModelSpec
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.store.state import State

_LEASE_SECONDS, _RENEW_SECONDS = 60, 15
_CHECK_SECONDS, _SWEEP_SECONDS = 1, 5
_LONGEST_HOURS = 2
# A copy with a draft takes more memory than its original.
_HEADROOM = 1.25


class BenchCopies:
    def __init__(self, state: State, cluster: Cluster) -> None:
        self._specs = state.model_specs
        self._cluster = cluster

    @contextlib.asynccontextmanager
    async def of(self, model: Model, replica: Replica) -> AsyncIterator[list[ModelSpec]]:
        """Stores copies that run where the replica does, for the length of the block."""
        drafts = _drafts(model)
        fits = _has_room(replica, self._cluster.hosts, len(drafts))
        lease = BenchLease(time.time() + _LEASE_SECONDS, "" if fits else replica.id)
        copies = [_copy(model, replica, n, draft, lease) for n, draft in enumerate(drafts, 1)]

        def check() -> None:
            if taken := [each.name for each in copies if each.name in self._specs.rows]:
                raise ApiError(
                    409,
                    "model_exists",
                    f"{model.name} is being measured already. Wait until {taken[0]!r} has left "
                    "`outrider model ls`.",
                )

        await self._specs.save_all({each.name: each for each in copies}, check)
        self._cluster.changed()
        try:
            yield copies
        finally:
            self._remove(self._stored(copies))

    async def hold(self, model: Model, copies: Sequence[ModelSpec]) -> NoReturn:
        """Renews the copies' leases. Raises once the model or a copy is gone, or time is up."""
        for _ in range(_LONGEST_HOURS * 3600 // _CHECK_SECONDS):
            for each in (model, *copies):
                if not self._stored([each]):
                    message = f"{each.name} was removed, so the benchmark has ended."
                    raise ApiError(404, "model_not_found", message)
            for spec in self._stored(copies):
                assert spec.bench
                if spec.bench.until < time.time() + _LEASE_SECONDS - _RENEW_SECONDS:
                    lease = structs.replace(spec.bench, until=time.time() + _LEASE_SECONDS)
                    self._specs.note(spec.name, structs.replace(spec, bench=lease))
            await asyncio.sleep(_CHECK_SECONDS)
        message = f"The benchmark was ended after {_LONGEST_HOURS} hours."
        raise ApiError(503, "bench_timeout", f"{message} Run it while the host is idle.")

    async def run(self) -> None:
        """Removes the copies that a killed proxy has left."""
        while True:
            now, specs = time.time(), self._specs.rows.values()
            self._remove([each for each in specs if each.bench and each.bench.until < now])
            await asyncio.sleep(_SWEEP_SECONDS)

    def _stored(self, copies: Sequence[ModelSpec]) -> list[ModelSpec]:
        """Those that are still there. Another model may have been given a removed one's name."""
        pairs = ((self._specs.rows.get(each.name), each) for each in copies)
        return [spec for spec, copy in pairs if spec and spec.created == copy.created]

    def _remove(self, copies: Iterable[ModelSpec]) -> None:
        for each in copies:
            self._specs.note(each.name, None)
            self._cluster.changed()


def _drafts(model: Model) -> list[str | None]:
    drafts = [None, "ngram"]
    if model.header and has_prediction_layers(model.header):
        drafts.append("mtp")
    return [*drafts, *filter(None, [model.settings.draft_source])]


def _has_room(replica: Replica, hosts: Mapping[str, Host], copies: int) -> bool:
    """Whether this many more replicas would get the same layout beside it."""
    layout, reading = replica.spec.layout, hosts[replica.host].reading
    if layout.parts or layout.offload == "partial":
        return False
    free = {each.id: (each.free_mib or 0) - reading.reserve_mib for each in reading.devices}
    ram = reading.ram_free_mib
    if reading.max_ram_mib is not None:
        ram = min(ram, reading.max_ram_mib - layout.ram_mib)
    needs = [(layout.ram_mib, ram), *((s.total_mib, free.get(s.device, 0)) for s in layout.shares)]
    return all(_HEADROOM * copies * need <= room for need, room in needs)


def _copy(
    model: Model, replica: Replica, number: int, draft: str | None, lease: BenchLease
) -> ModelSpec:
    parts = replica.spec.layout.all_parts(replica.host)
    places = [[f"{p.host}:{gpu}" for gpu in p.layout.devices] or [p.host] for p in parts]
    settings = structs.replace(
        model.settings,
        draft=draft,
        on=tuple(pin for each in places for pin in each),
        context=replica.spec.config.context,
        slots=replica.spec.config.slots,
        replicas=0,
        max_replicas=None,
        idle_seconds=3600,
        aliases=(),
        fallback=None,
        attached=(),
        min_speed=None,
        min_prompt_speed=None,
    )
    files = model.manifest, model.header, model.files_id
    return ModelSpec(copy_name(model.name, number), settings, time.time(), *files, bench=lease)
