"""The steps of `forebay erase`. Each can be repeated, and one that fails holds up no other.

The record comes first, so that nothing new is stored meanwhile. Then the spool is emptied, which
also ends the batches that were under way, and only then are the stored rows looked at.
"""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

from forebay.admin.problems import name_some
from forebay.config import Settings
from forebay.config.streams import Stream
from forebay.config.values import as_list
from forebay.erasure.databases import erase_in_database, streams_in_database
from forebay.erasure.eraser import Counts, Eraser
from forebay.erasure.in_force import FRESH_SECONDS
from forebay.erasure.lakes import Unfinished, erase_in_lake
from forebay.erasure.places import Places, streams_in
from forebay.erasure.record import Record, merged
from forebay.erasure.requests import Request, lifted
from forebay.erasure.spools import erase_in_damage, find_in_segments
from forebay.errors import BadSettings, Failure, Reason
from forebay.intake.events.id_secret import is_redacted
from forebay.query.lakes import check_lake
from forebay.spool.disk import Disk
from forebay.spool.owner import spool_errors
from forebay.supervisor.erase_spool import clear_spool
from forebay.terminal import printable


class Run:
    def __init__(
        self,
        settings: Settings,
        places: Places,
        request: Request,
        say: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        self.unfinished = False
        self._say = say
        self._warn = warn
        self._settings = settings
        self._places = places
        self._request = request
        self._copies = places.copies()
        self._total = Counts()
        self._dry_run = False

    def read_record(self) -> Record:
        for copy in self._copies:
            with self._step(f"cannot read the record of erasures in {copy.location}"):
                copy.read()
        return merged(erasure for copy in self._copies for erasure in copy.record.values())

    def lift(self, ids: Sequence[str]) -> None:
        record = self.read_record()
        if unknown := [id for id in ids if id not in record]:
            raise BadSettings(f"there is no erasure {unknown[0]!r}: see forebay erase --list")
        self._write_record(record | {id: lifted(record[id]) for id in ids})
        time.sleep(FRESH_SECONDS)
        self._say(f"Lifted {', '.join(ids)}. What was erased stays erased.")

    def check_streams(self) -> None:
        """A mistyped lake or stream would pass for one that holds nothing of the subject."""
        known = self._places.streams()
        for store in self._places.lakes.values():
            with contextlib.suppress(Failure):  # its own step will say so
                known.update(streams_in(store))
        for name in self._places.databases:
            with contextlib.suppress(Failure):
                known.update(streams_in_database(self._settings, name))
        if unknown := {*map(str.lower, self._request.streams)} - {*map(str.lower, known)}:
            raise BadSettings(f"there is no stream {min(unknown)!r}")
        if named := self._places.named_lake:
            check_lake(named, known)

    def erase(self, dry_run: bool) -> None:
        self._dry_run, places, secret = dry_run, self._places, self._settings.id_secret
        record = self.read_record()
        entries = self._request.entries(record, secret)
        eraser = Eraser(entries.values(), secret)
        if not dry_run:
            self._write_record(record | entries)
        known_to_all_at = time.monotonic() + FRESH_SECONDS * (not dry_run)
        if places.spool:
            with self._step(places.spool), spool_errors(places.spool):
                self._in_spool(places.spool, eraser)
        elif self._settings.spool_url:
            with self._step(self._settings.spool_url):
                self._in_bucket(eraser)
        time.sleep(max(0, known_to_all_at - time.monotonic()))
        self._in_lakes(eraser)
        self._in_databases(eraser)
        self._say(f"In all: {self._words(self._total)}")
        if not dry_run:
            ids = [erasure.id for erasure in eraser.erasures]
            self._say(f"In force as {name_some(ids)}, until forebay erase --lift ends it.")
        self._say("Out of reach:\n" + "\n".join(f"  {line}" for line in self._out_of_reach()))
        if self._request.values and not secret and not dry_run:
            self._warn(
                "the record has a salted hash of the value, and its readers could test guesses of "
                "a short one, such as a phone number. To prevent that, give every collector an "
                "id_secret, and run this again."
            )

    def _write_record(self, record: Record) -> None:
        for copy in self._copies:
            with self._step(f"cannot write the record of erasures to {copy.location}"):
                copy.add(record)

    def _in_spool(self, spool: str, eraser: Eraser) -> None:
        disk, counts = Disk(spool), Counts()
        for some in find_in_segments(disk, eraser, time.time()).values():
            counts.add(some)
        try:
            if not self._dry_run:
                clear_spool(self._settings, self._places.recorded, eraser, bool(counts))
            if counts:  # some may be in a sink too, so they are not in the total
                self._say(f"{spool}: {self._words(counts)} in the spool")
        finally:
            self._say_edited(spool, erase_in_damage(disk, eraser, self._dry_run))

    def _say_edited(self, spool: str, copies: int) -> None:
        if copies:
            self._say(f"{spool}/damaged: {'would edit' if self._dry_run else 'edited'} {copies}")

    def _in_bucket(self, eraser: Eraser) -> None:
        from forebay.bucket.objects import bucket_errors
        from forebay.bucket.spool import BucketSpool
        from forebay.supervisor.erase_bucket import clear_bucket, find_in_bucket

        spool, counts = BucketSpool(self._settings), Counts()
        for some in (holding := find_in_bucket(spool.objects, eraser)).values():
            counts.add(some)
        try:
            if not self._dry_run:
                clear_bucket(spool.objects, self._settings, self._places.recorded, holding)
            if counts:
                self._say(f"{spool.url}: {self._words(counts)} in the spool")
        finally:
            with bucket_errors(spool.url):
                self._say_edited(spool.url, erase_in_damage(spool, eraser, self._dry_run))

    def _in_lakes(self, eraser: Eraser) -> None:
        self._places.find_lakes()  # delivery may just have made one
        for store in self._places.lakes.values():
            with self._step(store.url):
                if not self._dry_run:
                    store.tidy()
                for stream in filter(eraser.covers, streams_in(store)):
                    with self._step(place := f"{store.url}/{stream}"):
                        try:
                            self._report(place, erase_in_lake(store, stream, eraser, self._dry_run))
                        except Unfinished as unfinished:
                            self._report(place, unfinished.counts)
                            raise
                self._places.check_collectors(store)

    def _in_databases(self, eraser: Eraser) -> None:
        for name, sink in self._places.databases.items():
            streams = set[str]()
            with self._step(sink.location):
                streams = streams_in_database(self._settings, name) | self._places.streams()
            for stream in sorted(filter(eraser.covers, streams)):
                with self._step(place := f"{sink.location} {stream}") as failures:
                    counts = erase_in_database(self._settings, name, stream, eraser, self._dry_run)
                    if counts is not None:
                        self._report(place, counts)
                if failures and failures[0].reason == Reason.UNREACHABLE:
                    break
        for location in sorted(self._places.unnamed_databases):
            with self._step(location):
                raise Failure("this spool's collector writes to it: give its URL with --to")

    def _report(self, place: str, counts: Counts) -> None:
        self._total.add(counts)
        self._say(printable(f"{place}: {self._words(counts)}"))

    def _words(self, counts: Counts) -> str:
        number = counts.removed + counts.redacted
        verbs = (
            ("redacted", "would redact") if self._request.fields else ("removed", "would remove")
        )
        return f"{verbs[self._dry_run]} {number:,} event{'s' * (number != 1)}"

    def _out_of_reach(self) -> Iterator[str]:
        places = self._places
        for location in sorted(places.brokers):
            who = "receiver" if location.startswith("http") else "broker"
            yield f"{location}: the {who} keeps the messages that it already has"
        for store in places.lakes.values():
            if not store.is_local:
                yield f"{store.url}: the bucket's own versions and replicas, if it keeps any"
        for sink in places.databases.values():
            yield f"{sink.location}: dead tuples until VACUUM FULL, the WAL, and backups"
        for url in sorted(places.missing_lakes):
            yield f"{url}: there is no such folder here"
        fields = Stream(redact=list(self._request.fields))
        for name, stream in self._settings.streams.items():
            if any(is_redacted(fields, path) for path in as_list(stream.id_field)):
                yield f"{name}: each event's id stays, and is a hash of the redacted field"
        if url := self._settings.spool_url:
            yield f"{url}: the bucket's own versions, and the caches of collectors that are gone"
        yield "other collectors' spools until they deliver, and their fallback lakes"
        yield "backups, copies of a lake, and what was logged before"

    @contextlib.contextmanager
    def _step(self, subject: str) -> Iterator[list[Failure]]:
        failures: list[Failure] = []
        try:
            yield failures
        except Failure as failure:
            failures.append(failure)
            words = str(failure)
            for sink in self._settings.sinks.values():
                words = sink.hide_secrets(words)
            self._warn(f"{subject}: {self._request.hide_values(words)}")
            self.unfinished = True
