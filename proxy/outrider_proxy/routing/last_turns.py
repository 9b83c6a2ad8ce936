"""Where each recent conversation had its last turn, even if that replica has since gone."""

from collections import OrderedDict
from dataclasses import dataclass

from outrider_protos.v1 import relay_pb2 as pb
from outrider_proxy.cluster.cluster import Cluster
from outrider_proxy.fleet.replicas import Replica
from outrider_proxy.routing.prompt_cache import Prompt

_MOST_TURNS = 8192


@dataclass(slots=True)
class LastTurn:
    # The model, and the hash of the whole prompt.
    key: tuple[str, int]
    host: str
    replica: str
    # The secret name that its agent knows the cache by.
    prompt_id: bytes
    tokens: int

    def offer_to(self, replica: Replica, cluster: Cluster) -> pb.LastTurn | None:
        """Where another replica may fetch the cache, unless it would wait there in vain."""
        if replica.id == self.replica or self.host not in cluster.sessions:
            return None
        status = holder.status if (holder := cluster.replicas.get(self.replica)) else None
        is_unwell = status and (status.silent or status.stalled or status.failure)
        if is_unwell or cluster.hosts[self.host].state == "frozen":
            return None
        host = "" if replica.host == self.host else self.host
        return pb.LastTurn(host=host, prompt_id=self.prompt_id, tokens=self.tokens)


class LastTurns:
    def __init__(self) -> None:
        # The oldest first.
        self._turns = OrderedDict[tuple[str, int], LastTurn]()

    def before(self, model: str, prompt: Prompt) -> LastTurn | None:
        """The longest earlier prompt that this one begins with."""
        for mark in reversed(prompt.marks):
            if turn := self._turns.get((model, mark)):
                return turn
        return None

    def add(self, turn: LastTurn, replaces: LastTurn | None) -> None:
        if replaces:
            self._turns.pop(replaces.key, None)
        self._turns[turn.key] = turn
        if len(self._turns) > _MOST_TURNS:
            self._turns.popitem(last=False)
