"""A refusal that an HTTP client is to see."""

from typing import Self

from outrider_protos.errors import OutriderError


class ApiError(OutriderError):
    def __init__(
        self,
        status: int,
        code: str,
        message: str,
        *,
        param: str | None = None,
        retry_after: int | None = None,
        should_retry: bool = True,
    ) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.param = param
        self.retry_after = retry_after
        # False tells SDKs to show the error at once, and not to wait for `retry_after`.
        self.should_retry = should_retry

    def fresh(self) -> Self:
        """A copy to raise. A stored error would, once raised, hold its request in a cycle."""
        copy = type(self).__new__(type(self), *self.args)
        vars(copy).update(vars(self))
        return copy


def invalid(message: str, param: str | None = None) -> ApiError:
    return ApiError(400, "invalid_request", message, param=param)
