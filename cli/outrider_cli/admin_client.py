"""Calls the proxy's admin API."""

import contextlib
import http.client
import json
import os
import ssl
import sys
import urllib.parse
from collections.abc import Generator, Iterator, Mapping
from pathlib import Path
from typing import Any

import platformdirs
import psutil

from outrider_cli.text import printable
from outrider_protos.errors import OutriderError
from outrider_proxy.addresses import SERVED_CERTIFICATE, is_loopback

# Adding a model waits for a host to read its header.
_SECONDS = 200
_ADMIN = ("admin", "api")


class RefusedError(OutriderError):
    def __init__(self, error: dict[str, str]) -> None:
        super().__init__(error["message"])
        self.code = error.get("code")


class AdminClient:
    def __init__(
        self, url: str, key: str | None, data_dir: Path, authority: Path | None = None
    ) -> None:
        self.url = (url if "://" in url else f"http://{url}").rstrip("/")
        self._key = key
        self._data_dir = data_dir
        self._authority = authority
        try:
            self._address = urllib.parse.urlsplit(self.url)
            self._port = self._address.port
        except ValueError as error:
            raise OutriderError(f"{url!r} is not a URL ({error}). Check --url.") from error
        self._home = self._local_directory()
        self._served = self._home and self._home / SERVED_CERTIFICATE
        if self._served and self._served.exists():
            self.url = self.url.replace("http://", "https://", 1)
        else:
            self._served = None

    def use_key(self, key: str) -> None:
        self._key = key

    def call(
        self, method: str, *path: str, body: object = None, query: Mapping[str, object] = {}
    ) -> Any:
        with self._request(method, (*_ADMIN, *path), body, query) as response:
            return _checked(json.load(response), response.status >= 400)

    def follow(self, method: str, *path: str) -> Iterator[Any]:
        """Yield each line of a streamed reply."""
        return self.events(method, *_ADMIN, *path)

    def events(self, method: str, *path: str, body: object = None) -> Generator[Any, None, None]:
        """Yield each line of JSON or server-sent event from any route, not only the admin's."""
        with self._request(method, path, body, {}) as response:
            for line in response:
                if (data := line.removeprefix(b"data:").strip()) not in (b"", b"[DONE]"):
                    reply = json.loads(data)
                    yield _checked(reply, "error" in reply)

    @contextlib.contextmanager
    def _request(
        self, method: str, path: tuple[str, ...], body: object, query: Mapping[str, object]
    ) -> Iterator[http.client.HTTPResponse]:
        address = self._address
        route = "/".join(urllib.parse.quote(os.fsencode(part), safe="") for part in path)
        route += f"?{urllib.parse.urlencode(query)}" if query else ""
        key = (self._key or self._local_key()).strip()
        try:
            with contextlib.closing(self._connection()) as link:
                link.request(
                    method,
                    f"{address.path.removesuffix('/v1')}/{route}",
                    body=None if body is None else json.dumps(body),
                    headers={"Authorization": f"Bearer {urllib.parse.quote(key)}"},
                )
                response = link.getresponse()
                yield response
            if warning := response.getheader("X-Outrider-Warning"):
                print(f"Warning: {printable(warning)}", file=sys.stderr)
        except ssl.SSLCertVerificationError as error:
            raise OutriderError(
                f"The certificate at {self.url} is not trusted ({error.verify_message}). Give "
                "--ca-cert that certificate or its authority's, and --url a name that it lists."
            ) from error
        except (OSError, ValueError, KeyError, TypeError, http.client.HTTPException) as error:
            raise OutriderError(
                f"No Outrider proxy answers at {self.url} ({error}). Start one with `outrider up`, "
                "or name its client port in --url or OUTRIDER_URL, with https:// if it has a "
                "--tls-cert."
            ) from error

    def _connection(self) -> http.client.HTTPConnection:
        host = self._address.hostname or ""
        if not self.url.lower().startswith("https://"):
            return http.client.HTTPConnection(host, self._port, timeout=_SECONDS)
        trusted = self._authority or self._served
        try:
            context = ssl.create_default_context(cafile=trusted)
        except ssl.SSLError as error:
            raise OutriderError(f"{trusted} is not a certificate in PEM form.") from error
        if trusted:
            # The file may hold the proxy's own certificate, and not an authority's.
            context.verify_flags = ssl.VERIFY_X509_PARTIAL_CHAIN
        # On its own host a proxy is known by its very certificate, whatever names that lists.
        context.check_hostname = bool(self._authority) or not self._served
        return http.client.HTTPSConnection(host, self._port, timeout=_SECONDS, context=context)

    def _local_key(self) -> str:
        """The key of a proxy on this host. It is never sent to another host."""
        with contextlib.suppress(OSError):
            return (self._home / "admin-key").read_text() if self._home else ""
        return ""

    def _local_directory(self) -> Path | None:
        """The proxy's data directory, if the URL names this host and this user may read that."""
        host = self._address.hostname or ""
        own = (each.address for some in psutil.net_if_addrs().values() for each in some)
        if not is_loopback(host) and host not in own:
            return None
        # Whoever gives a key may mean another proxy than that of the data directory.
        directories = [] if self._key else [self._data_dir]
        with contextlib.suppress(OSError):
            directories.insert(0, _data_dir_link(self._port or 80).readlink())
        return next((each for each in directories if os.access(each / "admin-key", os.R_OK)), None)


def _checked(reply: Any, is_error: bool) -> Any:
    if is_error:
        # Ollama's routes give only the message.
        error = reply["error"]
        raise RefusedError({"message": error} if isinstance(error, str) else error)
    return reply


def sign_in_link(url: str, code: str) -> str:
    """The link that signs in. The code is in the fragment, which no log or Referer gets."""
    return f"{url.removesuffix('/v1')}/admin#code={code}"


def publish_data_dir(port: int, data_dir: Path) -> None:
    """Tell this user's commands where the proxy on this port keeps its key."""
    link = _data_dir_link(port)
    with contextlib.suppress(OSError):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(data_dir)


def _data_dir_link(port: int) -> Path:
    return platformdirs.user_state_path("outrider") / f"proxy-{port}"
