"""The proxy's certificate, and the secrets by which it knows hosts, admins and clients."""

import contextlib
import hashlib
import hmac
import re
import secrets
import ssl
import time
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Literal

from msgspec import structs

from outrider_protos import link
from outrider_proxy.errors import ApiError
from outrider_proxy.store.base import ConflictError
from outrider_proxy.store.state import (
    REQUIRES_KEY,
    ApiKey,
    ClusterIdentity,
    Enrolment,
    State,
    Terms,
)

_IDENTITY = "cluster"


class Credentials:
    def __init__(self, state: State) -> None:
        self._state = state

    async def establish(self) -> None:
        if not self.is_established:
            # Of two proxies that start together, one takes the other's.
            with contextlib.suppress(ConflictError):
                await self._state.identity.save(_IDENTITY, _new_identity())
        if REQUIRES_KEY not in self._state.counters.rows and self.has_api_keys:
            self._state.counters.note(REQUIRES_KEY, 1)

    @property
    def is_established(self) -> bool:
        return _IDENTITY in self._state.identity.rows

    @property
    def identity(self) -> ClusterIdentity:
        return structs.replace(self._state.identity.rows[_IDENTITY], **self._state.secrets.rows)

    @property
    def join_token(self) -> link.JoinToken:
        certificate = ssl.PEM_cert_to_DER_cert(self.identity.certificate)
        return link.JoinToken(self.identity.join_secret, link.fingerprint(certificate))

    async def rotate(self, secret: Literal["join-token", "admin-key"]) -> None:
        """Replace a secret. The certificate stays, and with it every host that has joined."""
        if secret == "join-token":
            self._state.secrets.revoke("join_secret", _new_join_secret())
        else:
            self._state.secrets.revoke("admin_key", _new_admin_key())
        await self._state.journal.try_to_commit()

    def is_session_ended(self, token: str) -> bool:
        return _hash(token) in self._state.ended_sessions.rows

    async def end_session(self, token: str, expiry: float) -> None:
        ended = self._state.ended_sessions
        for digest in [digest for digest, until in ended.rows.items() if until < time.time()]:
            ended.note(digest, None)
        ended.revoke(_hash(token), expiry)
        await self._state.journal.try_to_commit()

    def is_join_secret(self, secret: str) -> bool:
        return _same(secret, self.identity.join_secret)

    def is_admin_key(self, key: str) -> bool:
        return _same(key, self.identity.admin_key)

    def is_enrolled(self, host: str) -> bool:
        return host in self._state.enrolments.rows

    def is_host_secret(self, host: str, secret: str) -> bool:
        enrolment = self._state.enrolments.rows.get(host)
        return enrolment is not None and _same(_hash(secret), enrolment.secret_hash)

    async def enrol(self, host: str, secret: str) -> None:
        try:
            await self._state.enrolments.save(host, Enrolment(_hash(secret), time.time()))
        except ConflictError:
            # An agent asks all of its proxies at once.
            if not self.is_host_secret(host, secret):
                raise

    def api_keys(self) -> list[ApiKey]:
        rows = self._state.keys.rows
        keys = [self._with_present_terms(digest, key) for digest, key in rows.items()]
        return sorted(keys, key=lambda key: key.name)

    @property
    def has_api_keys(self) -> bool:
        """Whether there is a key that can call models."""
        return any(not key.read_only for key in self._state.keys.rows.values())

    @property
    def requires_key(self) -> bool:
        """Whether a key that can call models has ever existed. Revoking it opens nothing."""
        return REQUIRES_KEY in self._state.counters.rows or self.has_api_keys

    def api_key(self, key: str) -> ApiKey | None:
        """Return the record of a key that can call models."""
        found = self._state.keys.rows.get(digest := _hash(key))
        return self._with_present_terms(digest, found) if found and not found.read_only else None

    def is_read_only_key(self, key: str) -> bool:
        found = self._state.keys.rows.get(_hash(key))
        return found is not None and found.read_only

    async def add_api_key(
        self, name: str, *, read_only: bool = False, terms: Terms | None = None
    ) -> str:
        """Return the new key. Only its hash is kept."""
        if not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            message = "Name a key with up to 64 letters, digits and . _ @ -"
            raise ApiError(400, "invalid_name", message, param="name")

        def check_name() -> None:
            if any(each.name == name for each in self.api_keys()):
                message = f"A key named {name} exists. Remove it, or choose another name."
                raise ApiError(409, "key_exists", message, param="name")

        key = "sk-otr-" + secrets.token_hex(24)
        row = ApiKey(name, key[:11], time.time(), read_only, terms or Terms())
        await self._state.keys.save_all({_hash(key): row}, check_name)
        return key

    def named_key(self, name: str) -> ApiKey:
        digest = self._digests(name)[0]
        return self._with_present_terms(digest, self._state.keys.rows[digest])

    async def set_terms(self, name: str, terms: Terms, fields: Iterable[str]) -> None:
        """Change these fields of a key's terms. Taking anything away counts as a revocation."""
        rows = {f"{digest}/{field}": terms for field in fields for digest in self._digests(name)}
        if terms.takes_from(self.named_key(name).terms):
            for place in rows:
                self._state.key_terms.revoke(place, terms)
            await self._state.journal.try_to_commit()
        else:
            await self._state.key_terms.save_all(rows)

    async def remove_api_key(self, name: str) -> None:
        state = self._state
        for digest in self._digests(name):
            if not state.keys.rows[digest].read_only:
                state.counters.revoke(REQUIRES_KEY, 1)
            state.keys.revoke(digest, None)
            state.revoked_keys.revoke(digest, time.time())
            for place in [each for each in state.key_terms.rows if each.startswith(digest)]:
                state.key_terms.revoke(place, None)
        await state.journal.try_to_commit()

    def _with_present_terms(self, digest: str, key: ApiKey) -> ApiKey:
        changed = {
            field: getattr(terms, field)
            for field in Terms.__struct_fields__
            if (terms := self._state.key_terms.rows.get(f"{digest}/{field}"))
        }
        return structs.replace(key, terms=structs.replace(key.terms, **changed)) if changed else key

    def _digests(self, name: str) -> list[str]:
        found = [digest for digest, key in self._state.keys.rows.items() if key.name == name]
        if not found:
            raise ApiError(
                404, "key_not_found", f"No key is named {name!r}. See `outrider key ls`."
            )
        return found


def _hash(secret: str) -> str:
    # Secrets are long and random, so a slow hash would add nothing.
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()


def _same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())


def _new_join_secret() -> str:
    return secrets.token_hex(link.SECRET_BYTES)


def _new_admin_key() -> str:
    return "otr-admin-" + secrets.token_hex(24)


def _new_identity() -> ClusterIdentity:
    # Imported here because only a first start needs it, and it stays in memory.
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, link.CERTIFICATE_NAME)])
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        # It is trusted by its fingerprint, so neither age nor a host's wrong clock may void it.
        .not_valid_before(datetime(1970, 1, 1, tzinfo=UTC))
        .not_valid_after(datetime(9999, 12, 31, tzinfo=UTC))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(link.CERTIFICATE_NAME)]), False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return ClusterIdentity(
        certificate=certificate.public_bytes(pem).decode(),
        private_key=private.decode(),
        join_secret=_new_join_secret(),
        admin_key=_new_admin_key(),
    )
