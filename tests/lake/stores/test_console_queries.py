"""The console's locked database, over each kind of store."""

import io

import duckdb
import pytest

from forebay.config import Settings
from forebay.config.formats import FORMATS
from forebay.config.sinks import SinkSettings
from forebay.config.streams import Stream
from forebay.lake.stores.base import open_store
from forebay.query.console.sandbox import connect
from support.lakes import table_of, write


def test_it_reads_the_streams_files_and_no_other(lake, tmp_path):
    formats = [name for name, kind in FORMATS.items() if not kind.log]
    for name in formats:
        write(lake.url, table_of([{"format": name}]), format=name)
    store = open_store(lake.url)
    store.put("events/_notes.txt", io.BytesIO(b"hush"))
    sinks = {"lake": SinkSettings(url=lake.url)}
    settings = Settings(spool=str(tmp_path), sinks=sinks, streams={"events": Stream()})
    sql = "SELECT data->>'format' FROM events"
    with connect(settings, sql) as (database, _):
        assert sorted(name for (name,) in database.execute(sql).fetchall()) == sorted(formats)
        with pytest.raises(duckdb.Error, match="Permission Error"):
            database.execute(f"FROM read_text('{store.url}/events/_notes.txt')").fetchall()
