"""API keys, certificates and a cluster's token. Of the keys, only digests leave this module."""

import hashlib
import hmac
import ipaddress
import logging
import re
import ssl
from collections.abc import Mapping, Sequence
from pathlib import Path

from foretell.api.errors import AuthenticationError, OptionError
from foretell.services import ports
from foretell.services.config import Access, ServerOptions
from foretell.services.config_file import read_text

logger = logging.getLogger(__name__)

_KEY = re.compile(r"(?=.{16,256}$)[A-Za-z0-9._~+/-]+=*")  # a bearer token of RFC 6750


def key_of(headers: Mapping[str, str]) -> str:
    """OpenAI's and Riva's clients put `Bearer` first, and openpi's `Api-Key`."""
    return headers.get("authorization", "").strip().rpartition(" ")[2]


def check_key(digests: Sequence[str], key: str) -> None:
    """With no digests, anyone is let in."""
    if digests and not any([hmac.compare_digest(_digest(key), digest) for digest in digests]):  # noqa: C419
        raise AuthenticationError("the API key is not valid" if key else "this server needs an API key")


def tenant_of(digests: Sequence[str], key: str) -> str:
    """The owner of a checked key's caches and named streams. Without keys, all clients are one tenant."""
    return _digest(key) if digests else ""


def pass_for(tenant: str, stream: str) -> str:
    """It lets an overlay follow one of a tenant's streams, and do nothing else."""
    return hmac.new(tenant.encode(), stream.encode(errors="replace"), "sha256").hexdigest()[:32]


def tenant_of_pass(digests: Sequence[str], stream: str, given: str) -> str | None:
    """The tenant whose pass for this stream is `given`, if there is one."""
    return next(
        (d for d in digests if hmac.compare_digest(given.encode(), pass_for(d, stream).encode())), None
    )


def read_digests(access: Access) -> tuple[str, ...]:
    if access.api_keys_file is None:
        return ()
    digests = []
    for number, line in enumerate(read_text(Path(access.api_keys_file)).splitlines(), 1):
        if key := line.partition("#")[0].strip():
            if not _KEY.fullmatch(key):
                raise OptionError(
                    f"{access.api_keys_file}, line {number}: a key is 16 to 256 of A-Z, a-z, 0-9 and ._~+/-,"
                    " with = only at its end"
                )
            digests.append(_digest(key))
    if not digests:
        raise OptionError(f"{access.api_keys_file} holds no key")
    return tuple(digests)


def read_token(path: Path) -> str:
    """A cluster's. Whoever has it can run any code on every node."""
    if not re.fullmatch(r"[!-~]{32,}", token := read_text(path).strip()):
        raise OptionError(
            f"{path} must hold one token of at least 32 characters, as `openssl rand -hex 32` gives"
        )
    return token


def check(options: ServerOptions) -> None:
    """Raise if the keys or the certificate cannot be used, or if strangers would be let in by accident."""
    access, digests = options.access, read_digests(options.access)
    if access.tls_certificate is not None:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(access.tls_certificate, access.tls_key, password="")
        except OSError as error:
            cause = "they are not a PEM certificate and its unencrypted key"
            raise OptionError(
                f"cannot use {access.tls_certificate} and {access.tls_key}:"
                f" {cause if isinstance(error, ssl.SSLError) else error.strerror}"
            ) from None
    if ipaddress.ip_address(ip := ports.resolve(options.host)).is_loopback:
        return
    if not digests and not access.allow_anonymous:
        raise OptionError(
            f"{ip} is not a loopback address: give --api-keys-file, or --allow-anonymous to let anyone in"
        )
    if not digests:
        logger.warning("There are no API keys: anyone who can reach %s can use this server", ip)
    if access.tls_certificate is None:
        logger.warning("There is no TLS: keys, requests and replies travel to and from %s unencrypted", ip)


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()
