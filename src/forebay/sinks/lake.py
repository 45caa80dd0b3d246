"""Files in a folder or a bucket, as plain files or a table. A batch always writes the same names.

The calling thread reads the spool and encodes. Whatever waits for the store runs on a pool, so
that files and streams go up side by side.
"""

import contextlib
import io
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, field
from pathlib import Path

from forebay.config import Settings
from forebay.config.formats import FORMATS
from forebay.errors import Failure, Reason, one_line, reason_of
from forebay.lake.files.formats import FILE_FORMATS
from forebay.lake.files.names import DataFile, Layout, publish_layout
from forebay.lake.files.staging import Content, StagedFile, Staging
from forebay.lake.progress import Progress, publish_progress
from forebay.lake.stores.base import ERASURES_FOLDER, OWN_FOLDER, Store, open_store
from forebay.lake.tables import prepare_for_log, table_class, table_kinds
from forebay.lake.tables.base import BatchMark, Table
from forebay.lake.uploads import Receipts, Room
from forebay.pool import Pool
from forebay.sinks.base import Batch, Sink, Written
from forebay.sinks.lake_paths import Paths, check_room, paths_of

_THREADS = 64
_STREAMS_AT_ONCE = 64  # each open table holds connections


def open_sink(name: str, settings: Settings) -> Sink:
    sink = settings.sinks[name]
    store = open_store(sink.url, sink.options)
    store.lacks_catalog = sink.lacks_catalog
    check_room(name, store, filter(sink.takes, settings.streams))
    scratch_folder = settings.spool or tempfile.gettempdir()
    return LakeSink(name, store, scratch_folder, sink.format or settings.format)


@dataclass
class _Stream:
    """One stream of one try at a batch."""

    name: str
    written: Written
    table: Table
    mark: BatchMark
    content: Content
    receipts: Receipts
    got_on: Callable[[], None]
    converted: dict[str, DataFile]  # by path
    files: list[DataFile] = field(default_factory=list)
    uploads: deque[Future[None]] = field(default_factory=deque)


class LakeSink(Sink):
    waits_for_flush = True
    concurrent = True

    def __init__(self, name: str, store: Store, scratch_folder: str, format: str) -> None:
        self._name = name
        self._store = store
        self._scratch_folder = scratch_folder
        self._table_class = self._class_of(format)
        self._checked: set[type[Table]] = set()
        self._reads_erasures = False
        self._prepared: set[str] = set()
        self._published: set[tuple[str, str]] = set()

    def write(self, batch: Batch) -> dict[str, Written]:
        # The plan's format may not be today's.
        if (kind := self._class_of(batch.plan.format)) not in self._checked:
            kind.check(self._store)
            self._checked.add(kind)
        paths = paths_of(batch, self._store, kind.has_log)
        written = {name: Written() for name in batch.streams}
        for start in range(0, len(batch.streams), _STREAMS_AT_ONCE):
            with Pool(_THREADS, _STREAMS_AT_ONCE) as pool:
                opening = [
                    pool.submit(self._open, kind, paths, name, written[name])
                    for name in batch.streams[start : start + _STREAMS_AT_ONCE]
                ]
                if due := {s.name: s for future in opening if (s := future.result())}:
                    self._deliver(paths, due, pool)
        return written

    def note_progress(self, progress: Progress) -> None:
        publish_progress(self._store, progress, self._misses_erasures())

    def _misses_erasures(self) -> bool:
        """So that `forebay erase` claims no more than is true."""
        try:
            if not self._reads_erasures:
                list(self._store.list(ERASURES_FOLDER))
                self._reads_erasures = True
        except Failure as failure:
            return failure.reason == Reason.ACCESS_DENIED
        return False

    def check(self) -> None:
        path = f"{OWN_FOLDER}/.check"
        self._store.put(path, io.BytesIO())
        with contextlib.suppress(Failure):  # delivery needs no right to delete
            self._store.remove(path)
        self._table_class.check(self._store)

    def _class_of(self, format: str) -> type[Table]:
        return table_class(FORMATS[format].table, f"sink {self._name}, as {format},")

    def _open(self, kind: type[Table], paths: Paths, name: str, written: Written) -> _Stream | None:
        """None if nothing is to be written."""
        with _failing_alone(written):
            receipts_file = Path(self._scratch_folder, f"{paths.plan.name}-{name}.uploaded")
            if paths.batch.has_changed:
                receipts_file.unlink(missing_ok=True)
            receipts = Receipts(receipts_file, self._store.url)
            if kind.has_log and name not in self._prepared:
                prepare_for_log(self._store, name)
                self._prepared.add(name)
            table = kind(self._store, name, writable=True)
            mark = paths.mark(name)
            if table.has(mark):
                receipts.discard()
                return None
            layout = paths.layout(name)
            content = Content.of(layout, table.declare(layout.columns, layout.partition_by))
            self._publish(name, content, layout)
            batch = paths.batch
            converted = {} if batch.is_first_try or kind.has_log else self._converted(name, mark)
            return _Stream(name, written, table, mark, content, receipts, batch.got_on, converted)
        return None

    def _converted(self, stream: str, mark: BatchMark) -> dict[str, DataFile]:
        """An earlier try's plain files that have joined a log since.

        That has their sizes, so they must stay as they are: another release may encode otherwise.
        """
        try:
            kinds = table_kinds(self._store.folders(stream))
            logs = [table_class(kind, f"the table {stream}")(self._store, stream) for kind in kinds]
            return {f.path: f for log in logs for f in log.files() if f.name.startswith(mark.name)}
        except Failure as failure:
            # Plain delivery needs no right to read, and no table's extra or catalog.
            if failure.reason in (Reason.UNAVAILABLE, Reason.UNREACHABLE):
                raise
            return {}

    def _publish(self, stream: str, content: Content, declared: Layout) -> None:
        """The declared layout too, so that a query takes its types where a table has others."""
        for layout in (content.layout, declared):
            if layout.tag and (stream, layout.tag) not in self._published:
                publish_layout(self._store, stream, layout)
                self._published.add((stream, layout.tag))

    def _deliver(self, paths: Paths, due: dict[str, _Stream], pool: Executor) -> None:
        batch = paths.batch
        format = FILE_FORMATS[FORMATS[batch.plan.format].files]
        room = Room()
        commits = []
        with contextlib.closing(Staging(format, batch.plan.bare, self._scratch_folder)) as staging:
            for name, stream in due.items():
                notes = stream.written.notes
                partitioner = paths.partitioner(name, notes)
                staging.begin(name, partitioner, stream.content, notes, stream.table.shape)
            for name, table in batch.tables(list(due)):
                if not due[name].written.failure:
                    with _failing_alone(due[name].written):
                        staging.add(name, table)
                    staging.sorter.spill()
            for name, stream in due.items():
                with _failing_alone(stream.written):
                    self._start_uploads(stream, paths, staging.finish(name), room, pool)
                # Last in the queue, so it waits only for uploads that have a thread.
                commits.append(pool.submit(self._commit, stream))
        for commit in commits:
            commit.result()

    def _start_uploads(
        self,
        stream: _Stream,
        paths: Paths,
        files: Iterator[tuple[str, StagedFile]],
        room: Room,
        pool: Executor,
    ) -> None:
        while not stream.written.failure and (found := next(files, None)):
            folder, staged = found
            stream.got_on()
            with contextlib.ExitStack() as held:
                held.callback(staged.close)
                path = paths.path(stream.name, folder, stream.content.layout, staged.rows)
                file = DataFile(path, staged.size, staged.rows)
                stored = stream.converted.get(path) or stream.receipts.find(file)
                stream.files.append(stored or file)
                if not stored:
                    held.enter_context(room.taken(staged.size))
                    upload = pool.submit(self._upload, stream, file, staged, held.pop_all())
                    stream.uploads.append(upload)
            while stream.uploads and stream.uploads[0].done():
                stream.uploads.popleft().result()

    def _upload(
        self, stream: _Stream, file: DataFile, staged: StagedFile, held: contextlib.ExitStack
    ) -> None:
        with held, _failing_alone(stream.written):
            stream.table.put(file.path, staged.file)
            stream.receipts.add(file)
            stream.got_on()

    def _commit(self, stream: _Stream) -> None:
        with _failing_alone(stream.written):
            for upload in stream.uploads:
                upload.result()
            if not stream.written.failure:
                if stream.files:  # damage may have taken all its rows
                    stream.table.commit(stream.mark, stream.files)
                stream.receipts.discard()
                stream.got_on()


@contextlib.contextmanager
def _failing_alone(written: Written) -> Iterator[None]:
    try:
        yield
    except Failure as failure:
        written.failure = written.failure or failure
    except Exception as error:
        written.failure = written.failure or Failure(one_line(error), reason_of(error))
