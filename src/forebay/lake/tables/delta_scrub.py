"""For erasure: takes out of a Delta log what it says about files that have left the table.

A path may hold a `partition_by` value, and another program's statistics may hold any. The commits
are written over, as a deleted one would free its number for a writer that is behind.
"""

import io
import re
from collections.abc import Callable, Collection
from urllib.parse import unquote

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from forebay.lake.files.names import kind_of
from forebay.lake.files.parquet_file import open_parquet
from forebay.lake.stores.base import OWN_FOLDER, Store, unless_missing
from forebay.lake.tables.delta_repair import ACTIONS, LOG
from forebay.lake.tables.plain import for_each

_VERSIONED = re.compile(r"/(\d{20})\.(json|checkpoint\.parquet)$")


def scrub(
    store: Store, stream: str, version: int, live: Collection[str], checkpoint: Callable[[], None]
) -> None:
    """`live` are the paths of that version's files, and `checkpoint` makes its checkpoint."""
    names = {path.rpartition("/")[2] for path in live}  # however a writer has encoded the folders

    def tells(path: str | None) -> bool:
        if path is None or (name := unquote(path).rpartition("/")[2]) in names:
            return False
        kind = kind_of(name)
        return path.count("/") > 2 or not kind or kind.tag is None or kind.table != "delta"

    def note_if_telling(path: str) -> None:
        with unless_missing():
            if _scrubbed(store.get(path), tells):
                telling.append(path)

    for_each(store.remove, list(store.list(f"{OWN_FOLDER}/torn/{stream}")))
    telling: list[str] = []
    for_each(note_if_telling, [path for v, path in _log(store, stream, "json") if v <= version])
    # From then on, no reader starts at a version that has those files.
    checkpoint()
    for number, path in _log(store, stream, "checkpoint.parquet"):
        if number < version and telling:
            store.remove(path)
    # A file's addition goes before its removal, in case of a kill.
    for path in sorted(telling):
        with unless_missing():
            if commit := _scrubbed(store.get(path), tells):
                store.put(path, io.BytesIO(commit))
    for number, path in _log(store, stream, "checkpoint.parquet"):
        if number >= version:
            _drop_removals(store, path, tells)


def mentioned(store: Store, stream: str) -> set[str]:
    """The files that any commit or checkpoint names, and the copies of torn commits."""

    def named_in(path: str) -> list[str]:
        files = []
        with unless_missing():
            content = store.get(path)
            if path.endswith(".json"):
                actions = msgspec.json.Decoder().decode_lines(content)
            else:
                checkpoint = open_parquet(pa.BufferReader(content))
                actions = checkpoint.read(
                    ["add.path", "remove.path"], use_threads=False
                ).to_pylist()
            files = [action.get(name) for action in actions for name in ("add", "remove")]
        return [f"{stream}/{unquote(file['path'])}" for file in files if file and file["path"]]

    log = filter(_VERSIONED.search, store.list(f"{stream}/{LOG}"))
    return set(store.list(f"{OWN_FOLDER}/torn/{stream}")).union(*for_each(named_in, log))


def _log(store: Store, stream: str, ending: str) -> list[tuple[int, str]]:
    found = ((_VERSIONED.search(path), path) for path in store.list(f"{stream}/{LOG}"))
    return sorted((int(name[1]), path) for name, path in found if name and name[2] == ending)


def _scrubbed(commit: bytes, tells: Callable[[str | None], bool]) -> bytes | None:
    """None if it has nothing to take out."""
    actions = [msgspec.json.decode(line) for line in commit.splitlines() if line.strip()]
    kept = [a for a in actions if not tells((a.get("add") or a.get("remove") or {}).get("path"))]
    if len(kept) == len(actions):
        return None
    kept = kept or [{"commitInfo": {}}]
    if ACTIONS in kept[0].get("commitInfo", ()):
        kept[0]["commitInfo"][ACTIONS] = len(kept) - 1
    return msgspec.json.Encoder().encode_lines(kept)


def _drop_removals(store: Store, path: str, tells: Callable[[str | None], bool]) -> None:
    actions = open_parquet(pa.BufferReader(store.get(path))).read(use_threads=False)
    kept = [not (removal and tells(removal["path"])) for removal in actions["remove"].to_pylist()]
    if not all(kept):
        pq.write_table(actions.filter(kept), content := io.BytesIO())
        content.seek(0)
        store.put(path, content)
