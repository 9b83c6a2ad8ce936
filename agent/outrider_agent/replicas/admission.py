"""Decides how much a new engine must prove before it serves, and keeps what it has proved."""

import asyncio
import time

from outrider_agent.inventory import Inventory
from outrider_agent.models.storage.components import LocalModel
from outrider_agent.replicas.health.prober import Prober
from outrider_agent.replicas.loading import LoadedEngine
from outrider_agent.replicas.proofs import Proof, Proofs, fingerprint, place_of
from outrider_protos.v1 import replica_pb2 as pb


class Admission:
    """Only probes are ever postponed. Files and memory are verified at every load."""

    def __init__(self, spec: pb.ReplicaSpec, inventory: Inventory, proofs: Proofs) -> None:
        # What it held on each GPU after an earlier load's probes, and so may yet grow to.
        self._earlier_mib: dict[str, int] = {}
        self._spec = spec
        self._inventory = inventory
        self._proofs = proofs
        self._fingerprint = ""
        # Empty for a span, whose other hosts this agent cannot vouch for.
        build = None if spec.layout.parts else inventory.builds.get(spec.layout.build)
        self._place = place_of(spec, build) if build else ""

    @property
    def has_run_here(self) -> bool:
        return self._proofs.find(self._place) is not None

    async def admit(self, prober: Prober, model: LocalModel, pids: list[int]) -> None:
        spec = self._spec
        if self._place:
            self._fingerprint = await fingerprint(spec.layout, model, self._inventory, pids)
        if self._place and spec.may_postpone_probes and not spec.trial:
            proof = self._proofs.find(self._place)
            if proof and proof.fingerprint != self._fingerprint:
                proof = None
            if await prober.postpone(proof.findings if proof else None):
                self._earlier_mib = proof.measured_mib if proof else {}
                return
        await prober.admit()

    async def keep_proof(self, prober: Prober, engine: LoadedEngine) -> None:
        """Stores the proof once the probes have passed, and never returns."""
        await prober.has_admitted.wait()
        if self._place:
            held = {device: self.grown(device, mib) for device, mib in engine.measured_mib.items()}
            proof = Proof(self._fingerprint, prober.findings(), held, time.time())
            await self._proofs.keep(self._place, proof)
        await asyncio.Future()

    def grown(self, device: str, measured_mib: int) -> int:
        """The memory that it holds on a GPU once it has done some work."""
        return max(measured_mib, self._earlier_mib.get(device, 0))

    async def forget_proof(self) -> None:
        await self._proofs.forget(self._place)
