"""Who may use the admin address. It shows customers' events."""

import enum
import ipaddress
import secrets
import socket
from collections.abc import Mapping
from typing import Literal, NamedTuple

from forebay.config import Settings

_LINK = "the link that `forebay console` prints"
_NO_TOKEN = "this collector has no admin token, and that is not its key"


class Denied(Exception):
    def __init__(self, status: int, code: str, message: str) -> None:
        super().__init__(message)
        self.status = status
        self.code = code


class Access(enum.IntEnum):
    """What a route asks of a visitor. Each includes those before it."""

    ANYONE = enum.auto()  # under any host name, as scrapers have their own
    PAGE = enum.auto()  # the console's files, which hold no data
    STATUS = enum.auto()
    EVENTS = enum.auto()
    CONTROL = enum.auto()


class Visitor(NamedTuple):
    access: Access
    secret: Literal["none", "good", "wrong"]


class Guard:
    def __init__(self, settings: Settings, key: str, link_key: str) -> None:
        """`key` is as good as the admin token. `link_key` only reads."""
        self._token = settings.admin_token
        self._secrets = {link_key: Access.EVENTS, key: Access.CONTROL, self._token: Access.CONTROL}
        self._loopback = settings.admin.is_loopback
        names = ["localhost", settings.admin.host, *settings.admin_hosts]
        if not self._loopback:
            names.append(socket.gethostname())
        self._names = {_name(name) for name in names}

    def admit(self, headers: Mapping[str, str], needed: Access) -> Visitor:
        """Raises Denied. Browsers send no secret by themselves, so other sites can't borrow it."""
        if needed > Access.ANYONE:
            self._check_site(headers)
        visitor = self._identify(headers.get("Authorization", ""))
        if needed <= Access.PAGE:
            return visitor
        if visitor.access == Access.PAGE and not self._token:
            message = f"off loopback, this needs an --admin-token, or {_LINK}"
            raise Denied(403, "token_not_set", message)
        # Also where none is needed: a stale contact's key must not reach another collector.
        if visitor.secret == "wrong":
            message = "the admin token is wrong" if self._token else _NO_TOKEN
            raise Denied(401, "unauthorized", message)
        if visitor.access >= needed:
            return visitor
        if needed == Access.EVENTS and not self._token:
            message = f"events are private: use {_LINK}, or run the command as the spool's owner"
            raise Denied(401, "unauthorized", message)
        raise Denied(401, "unauthorized", "this needs the admin token")

    def _identify(self, authorization: str) -> Visitor:
        unproven = Access.STATUS if self._loopback and not self._token else Access.PAGE
        scheme, _, offered = authorization.partition(" ")
        if scheme.lower() != "bearer":
            return Visitor(unproven, "none")
        for secret, access in self._secrets.items():
            if secret and secrets.compare_digest(_bytes(offered.strip()), _bytes(secret)):
                return Visitor(access, "good")
        return Visitor(unproven, "wrong")

    def _check_site(self, headers: Mapping[str, str]) -> None:
        host = headers.get("Host", "localhost").lower()  # a browser always sends one
        if not self._is_ours(_name(host)):
            message = "this is not a name of the admin address; --admin-host adds one"
            raise Denied(403, "host_forbidden", message)
        if headers.get("Origin", f"http://{host}").lower().partition("://")[2] != host:
            raise Denied(403, "origin_forbidden", "other sites may not use the admin address")

    def _is_ours(self, name: str) -> bool:
        """A page can point its own DNS name at this machine, but can't be served from its IP."""
        if name in self._names:
            return True
        try:
            return ipaddress.ip_address(name).is_loopback or not self._loopback
        except ValueError:
            return False


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _name(host: str) -> str:
    """Less the port, which a tunnel or a proxy changes."""
    name, colon, port = host.lower().rpartition(":")
    return (name if colon and port.isdigit() else host.lower()).strip("[]")
