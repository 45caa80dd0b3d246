"""The link that opens the console with its events.

Its key stays in the spool across restarts, so that an open page goes on. It is in the link's
fragment, which browsers send to no server or proxy.
"""

import os
import shlex
from pathlib import Path
from typing import IO

from forebay.admin.contact import Contact, read_contact
from forebay.durable import create_private

_FILE_NAME = "console.key"
_KEY_CHARACTERS = 43


def read_link_key(spool: str) -> str | None:
    try:
        key = Path(spool, _FILE_NAME).read_text(encoding="ascii")
    except (OSError, UnicodeDecodeError):
        return None
    return key if len(key) == _KEY_CHARACTERS else None  # a crash may have cut it short


def write_link_key(spool: str, key: str) -> None:
    with create_private(Path(spool, _FILE_NAME)) as file:
        file.write(key.encode())


def link_to(contact: Contact) -> str:
    return f"{contact.url}/#key={contact.link_key}"


def how_to_open(spool: str, output: IO[str]) -> list[str]:
    """Lines for `output`. They hold the link only if a person reads them, and no log."""
    if _is_unlogged(output) and (contact := read_contact(spool)):
        return [
            "Open the console (the link shows events, so keep it private):",
            f"  {link_to(contact)}",
        ]
    command = shlex.join(["forebay", "console", "--spool", os.path.abspath(spool)])
    return ["Get the private link to the console:", f"  {command}"]


def _is_unlogged(output: IO[str]) -> bool:
    """The terminal of process 1 is a container's own, all of which goes to the container's log."""
    return output.isatty() and os.getsid(0) != 1
