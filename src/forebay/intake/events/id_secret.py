"""When an event's id needs `id_secret`.

An id is a hash. If it is made of a redacted field, such as a phone number, anyone who can read the
rows could find the value again by hashing guesses, unless the hash has a key.
"""

import os
import secrets
from pathlib import Path

from forebay.config import Settings
from forebay.config.streams import SEGMENT, Stream, covers, overlaps
from forebay.config.values import as_list
from forebay.durable import sync_file, sync_folder
from forebay.errors import BadSettings, Failure
from forebay.processes.nameless_files import locked
from forebay.rows.redact import CLOUDEVENT_DATA

MESSAGE_ID = "messageId"  # the identity of Segment's calls


def is_redacted(stream: Stream, path: str) -> bool:
    """Whether any of the value at `path` may be hidden, here or at the end of a route."""
    in_cloudevents = [CLOUDEVENT_DATA + hidden for hidden in stream.hidden]
    return overlaps(stream.hidden, path) or covers(in_cloudevents, path)


def hiding_secret(settings: Settings, stream: str) -> str | None:
    """The key for any id that is made of what the stream redacts. None if it redacts nothing."""
    return secret_for_ids(settings) if settings.streams[stream].hidden else None


def secret_for_ids(settings: Settings) -> str:
    if settings.spool_url and not settings.id_secret:
        from forebay.bucket.setup import shared_secret

        return shared_secret(settings.spool_url)
    try:
        return settings.id_secret or _kept_secret(Path(settings.spool, "id-secret"))
    except OSError as error:
        raise Failure(f"cannot keep a secret for ids in the spool: {error}") from None


def _kept_secret(path: Path) -> str:
    """Made by the first intake process that needs it."""
    with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0) as file:
        with locked(file.fileno()):
            if not (secret := file.read()):
                file.write(secret := secrets.token_hex().encode())
                sync_file(file.fileno())
                sync_folder(path.parent)
        return secret.decode(errors="replace")


def check_id_secret(settings: Settings) -> None:
    if settings.id_secret:
        return
    for name, stream in settings.streams.items():
        for path in as_list(stream.id_field) + ([MESSAGE_ID] if name == SEGMENT else []):
            if is_redacted(stream, path):
                raise BadSettings(
                    f"stream {name}: ids are made of {path}, which is redacted, and would give it "
                    "away: set id_secret (--id-secret, FOREBAY_ID_SECRET) to a long random "
                    "secret, the same on every collector"
                )
