"""What `forebay replay` and the console both know of stored dead letters."""

import io
import secrets
from collections.abc import Iterable, Iterator

from forebay.lake.stores.base import OWN_FOLDER, Store

# As SQL. Those with the same stream, stage, sink and reason are a group. Its id stands for it in
# a command, where a reason would need quoting.
CAUSE = "TRY(json_extract_string(data, ['$.stream', '$.stage', '$.sink', '$.reason']))"
GROUP_ID = f"left(md5(coalesce(to_json({CAUSE})::VARCHAR, '')), 16)"

_NOTES = f"{OWN_FOLDER}/replayed"


def replayed_ids(store: Store) -> Iterator[list[str]]:
    """A list for each note."""
    return (store.get(path).decode().splitlines() for path in store.list(_NOTES))


def note_replayed(store: Store, ids: Iterable[str]) -> None:
    lines = io.BytesIO("".join(f"{id}\n" for id in ids).encode())
    store.put(f"{_NOTES}/{secrets.token_hex(16)}.ids", lines)
