"""What marks a model as a temporary copy that `outrider bench` measures."""

from msgspec import Struct


class BenchLease(Struct, frozen=True):
    # Any proxy removes the copy after this time.
    until: float
    # The id of the original's replica whose memory the copies take, in turn. It is replaced only
    # for a request. Empty where they all fit beside it.
    borrows: str = ""


def copy_name(model: str, number: int = 1) -> str:
    return f"{model} (bench {number})"
