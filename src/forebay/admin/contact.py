"""How commands find the collector that runs on a spool: a file that only its owner can read."""

import os
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import msgspec

from forebay.config.load import DEFAULT_FILE, load_only
from forebay.config.settings import DEFAULT_SPOOL
from forebay.durable import create_private
from forebay.errors import BadSettings, Failure

_FILE_NAME = "admin.json"
_KEYS = ("spool", "cache", "admin", "admin_token")


class Contact(msgspec.Struct):
    url: str
    key: str  # random for each run, and as good as the admin token
    file: str = ""  # that a reload reads
    link_key: str = ""  # for the console's link


def write_contact(spool: str, contact: Contact) -> None:
    with create_private(Path(spool, _FILE_NAME)) as file:
        file.write(msgspec.json.encode(contact))


def remove_contact(spool: str) -> None:
    Path(spool, _FILE_NAME).unlink(missing_ok=True)


def find_collector(given: Mapping[str, Any], file: str | None) -> Contact:
    """The one that runs on the spool, which needs no token, or else the one at --admin."""
    try:
        settings = load_only(_KEYS, given, file)
    except BadSettings:  # a file in mid-edit must not hide a collector that can be found without it
        settings = load_only(_KEYS, given, os.devnull)
        if "admin" not in given and not read_contact(settings.spool):
            raise
    named = Contact(settings.admin.url(), settings.admin_token or "")
    contact = read_contact(settings.spool)
    if "admin" in given:
        return contact if contact and contact.url == named.url else named
    if not contact and "spool" in given:
        if settings.spool_url:
            raise Failure(f"no collector on {settings.spool_url} runs here: name one with --admin")
        raise Failure(f"no collector is running on the spool {settings.spool}, or it isn't yours")
    return contact or _on_former_spool(Path(file or DEFAULT_FILE).absolute()) or named


def _on_former_spool(file: Path) -> Contact | None:
    """The collector that was started from this file, which has named another spool since."""
    nearby = (
        found.parent
        for depth in ("*", "*/*")
        for found in file.parent.glob(f"{depth}/{_FILE_NAME}")
    )
    contacts = filter(None, map(read_contact, chain([DEFAULT_SPOOL], map(str, nearby))))
    return next((contact for contact in contacts if contact.file == str(file)), None)


def read_contact(spool: str) -> Contact | None:
    """A collector that was killed leaves its contact behind."""
    try:
        return msgspec.json.decode(Path(spool, _FILE_NAME).read_bytes(), type=Contact)
    except (OSError, msgspec.DecodeError):
        return None
