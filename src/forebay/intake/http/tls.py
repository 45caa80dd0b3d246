"""HTTPS, with a certificate that can be renewed while the collector runs."""

import contextlib
import os
import ssl
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from forebay.config import Settings
from forebay.errors import BadSettings
from forebay.processes.nameless_files import nameless_file


def read_certificate(settings: Settings) -> list[bytes]:
    """What `Settings.certificate` should be now. Raises BadSettings unless that is usable."""
    try:
        files = [Path(path).read_bytes() for path in (settings.tls_cert, settings.tls_key) if path]
    except OSError as error:
        raise BadSettings(f"cannot read {error.filename} for TLS: {error.strerror}") from None
    if files != settings.certificate:
        load_certificate(replace(settings, certificate=files))
    return files


def load_certificate(settings: Settings) -> ssl.SSLContext:
    """With no key, the certificate's file must hold that too."""
    cert, key = settings.tls_cert, settings.tls_key

    def refuse_to_prompt() -> str:
        raise BadSettings(f"the TLS key {key or cert} is encrypted: save it without a passphrase")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        with _as_file(settings.certificate[0]) as chain, _as_file(settings.certificate[-1]) as pem:
            context.load_cert_chain(chain, pem, refuse_to_prompt)
    except ssl.SSLError as error:
        cause = (error.reason or "").lower().replace("_", " ") or "not a PEM certificate and key"
        given = f"--tls-key {key}" if key else "no --tls-key"
        raise BadSettings(f"cannot use --tls-cert {cert} with {given}: {cause}") from None
    except OSError as error:
        raise BadSettings(f"cannot load --tls-cert {cert}: {error.strerror}") from None
    return context


@contextlib.contextmanager
def _as_file(content: bytes) -> Iterator[str]:
    """Python loads a certificate only from a path."""
    file = nameless_file()
    try:
        os.pwrite(file, content, 0)
        yield f"/dev/fd/{file}"
    finally:
        os.close(file)
