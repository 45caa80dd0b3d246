"""Calls to a running collector's admin address."""

import contextlib
import http.client
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import urlencode, urlsplit

import msgspec

from forebay.admin.contact import Contact, read_contact
from forebay.admin.status import Status
from forebay.config.values import MIB
from forebay.errors import BadSettings, Failure, one_line
from forebay.reports import DeliveryReport

FLUSH_SECONDS = 30.0
MAX_REPLAY_BYTES = 16 * MIB  # or twice --max-body, if that is more
_REPLAY_SECONDS = 300.0
_RELOAD_SECONDS = 300.0
_REPLY_SECONDS = 15.0


def get_status(contact: Contact) -> Status:
    with _request(contact, "GET", "/status", _REPLY_SECONDS) as reply:
        return msgspec.json.decode(reply.read(), type=Status)


def open_tail(contact: Contact, streams: Sequence[str]) -> Iterator[bytes]:
    """The lines of `/tail`, until the collector stops."""
    query = urlencode({"stream": streams}, doseq=True)
    with (
        _request(contact, "GET", f"/tail?{query}", _REPLY_SECONDS) as reply,
        contextlib.suppress(http.client.IncompleteRead, ConnectionResetError),
    ):
        yield from (line for line in reply if line.endswith(b"\n"))


def flush_collector(spool: str) -> DeliveryReport | None:
    """Has the spool's collector deliver what it holds. None if no collector runs there."""
    if contact := read_contact(spool):
        with (
            contextlib.suppress(Failure),
            _request(contact, "POST", "/flush", FLUSH_SECONDS + 5) as reply,
        ):
            return msgspec.json.decode(reply.read(), type=DeliveryReport)
    return None


def release_spool(spool: str) -> None:
    """Has the spool's collector, if one runs, close its segments and forget its examples."""
    if contact := read_contact(spool):
        with contextlib.suppress(Failure), _request(contact, "POST", "/release", _REPLY_SECONDS):
            pass


def reload(contact: Contact) -> list[str]:
    """The keys of the settings that changed."""
    if not contact.key:  # no collector has this spool, and no token is given
        get_status(contact)
        raise BadSettings(
            f"the collector at {contact.url} runs on another spool, or is another user's: give "
            "its --spool or its --admin-token. A change of spool needs a restart."
        )
    with _request(contact, "POST", "/reload", _RELOAD_SECONDS) as reply:
        return msgspec.json.decode(reply.read(), type=dict[str, list[str]])["changed"]


def revoke_links(contact: Contact) -> None:
    with _request(contact, "POST", "/revoke-links", _REPLY_SECONDS):
        pass


def replay(spool: str, body: bytes) -> bytes:
    """Hands the body to one intake process's `replay`, and returns its result as JSON."""
    if not (contact := read_contact(spool)):
        raise Failure(f"no collector is running on the spool {spool}")
    with _request(contact, "POST", "/replay", _REPLAY_SECONDS, body) as reply:
        return reply.read()


@contextlib.contextmanager
def _request(
    contact: Contact, method: str, path: str, seconds: float, body: bytes | None = None
) -> Iterator[http.client.HTTPResponse]:
    """Yields a 200 reply. Whatever else happens, also while it is read, is a Failure."""
    if not contact.key.isprintable():
        raise Failure("the admin token holds a line break or another control character")
    headers: Any = {"Authorization": f"Bearer {contact.key}".encode()} if contact.key else {}
    connection = http.client.HTTPConnection(urlsplit(contact.url).netloc, timeout=seconds)
    try:
        connection.request(method, path, body, headers)
        reply = connection.getresponse()
        if reply.status != 200:
            error = msgspec.json.decode(reply.read(), type=_Error)
            if error.code == "bad_settings":
                raise BadSettings(error.message)
            if error.code == "unknown_path":  # intake's word
                raise Failure(f"{contact.url} takes events, and is not the admin address")
            raise Failure(f"the collector at {contact.url} refused: {error.message}")
        yield reply
    except ConnectionRefusedError:
        raise Failure(
            f"no collector is running at {contact.url}: name one with --spool or --admin"
        ) from None
    except (OSError, http.client.HTTPException) as error:
        raise Failure(f"no answer from {contact.url}: {one_line(error)}") from None
    except msgspec.DecodeError:
        raise Failure(f"{contact.url} is not a collector's admin address") from None
    finally:
        connection.close()


class _Error(msgspec.Struct):
    code: str
    message: str
