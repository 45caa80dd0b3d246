"""What a segment's file promises to its readers."""

import errno
import os
import subprocess
import sys

import pytest

from forebay import durable
from forebay.bucket import open_spool
from forebay.config import Settings
from forebay.config.sinks import SinkSettings
from forebay.spool.disk import Disk
from forebay.spool.writer import Writer
from support.lanes import group


@pytest.fixture
def disk(tmp_path):
    (disk := Disk(tmp_path)).folder.mkdir()
    return disk


def write(writer):
    writer.commit([writer.encode([group([{}])])])


def published_to_another_process(disk, segment):
    code = "import sys; from forebay.spool.disk import Disk\n"
    code += "print(Disk(sys.argv[1]).open(sys.argv[2]).published())"
    return subprocess.check_output(
        [sys.executable, "-c", code, disk.folder.parent, segment]
    ).strip()


def test_a_writer_keeps_its_lock_when_its_process_opens_and_closes_the_segment(disk):
    write(writer := Writer(disk))
    [segment] = disk.names()
    disk.path(segment).read_bytes()
    assert published_to_another_process(disk, segment) == b"%d" % disk.size(segment)
    writer.close_segment()
    assert published_to_another_process(disk, segment) == b"None"


def test_nothing_is_acknowledged_into_a_segment_that_was_removed(disk):
    write(writer := Writer(disk))
    disk.remove(*disk.names())
    with pytest.raises(OSError, match="removed"):
        write(writer)
    write(writer)
    assert disk.used_bytes()


@pytest.mark.parametrize(
    ("answer", "calls"), [(0, ["full"]), (errno.ENOTSUP, ["full", "plain"]), (errno.EIO, None)]
)
def test_macos_syncs_files_and_folders_fully_where_it_can(tmp_path, monkeypatch, answer, calls):
    def fcntl(_, command):
        made.append({51: "full"}[command])  # F_FULLFSYNC in <sys/fcntl.h>
        if answer:
            raise OSError(answer, os.strerror(answer))

    for sync in (lambda: durable.sync_file(0)), lambda: durable.sync_folder(tmp_path):
        made = []
        with monkeypatch.context() as patch:
            patch.setattr(sys, "platform", "darwin")
            patch.setattr(durable.fcntl, "fcntl", fcntl)
            patch.setattr(os, "fsync", lambda _, made=made: made.append("plain"))
            if calls:
                sync()
                assert made == calls
            else:
                with pytest.raises(OSError, match="Input/output"):
                    sync()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told what to cache")
def test_the_middle_of_a_backlog_leaves_the_page_cache_once(disk, monkeypatch):
    def advise(descriptor, *_):
        dropped.append(os.path.basename(os.readlink(f"/proc/self/fd/{descriptor}")))

    dropped, writer = [], Writer(disk)
    write(writer)
    monkeypatch.setattr(os, "posix_fadvise", advise)
    monkeypatch.setattr("forebay.spool.disk._CACHED_OLDEST_BYTES", 3 * disk.used_bytes())
    monkeypatch.setattr("forebay.spool.disk._CACHED_NEWEST_BYTES", 2 * disk.used_bytes())
    for _ in range(8):
        writer.close_segment()
        write(writer)
    assert dropped == [disk.path(name).name for name in disk.names()[3:6]]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is told what to cache")
@pytest.mark.parametrize(
    ("sinks", "dropped"),
    [({"a": "lake"}, [(0, 16), (16, 32)]), ({"a": "lake", "b": "other-lake"}, [])],
)
def test_what_was_read_leaves_the_page_cache_unless_another_sink_wants_it(
    disk, monkeypatch, sinks, dropped
):
    writer, advised = Writer(disk), []
    write(writer)
    [name] = disk.names()
    monkeypatch.setattr(os, "posix_fadvise", lambda _, *where: advised.append(where[:2]))
    monkeypatch.setattr("forebay.spool.disk._UNCACHED_AT_ONCE_BYTES", 16)
    sinks = {sink: SinkSettings(url=url) for sink, url in sinks.items()}
    file = open_spool(Settings(spool=str(disk.folder.parent), sinks=sinks)).open(name)
    content = file.read(0, 10) + file.read(10, 10) + file.read(20, 30)
    file.close()
    writer.close_segment()
    assert content == disk.path(name).read_bytes()[:50]
    assert advised == dropped
