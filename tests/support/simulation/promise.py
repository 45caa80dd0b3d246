"""What the sinks must hold at the end: each acknowledged event once, or else counted as lost."""

import math
from collections import Counter, defaultdict

from forebay.spool.damage import total_damage
from support.checker import PromiseBroken
from support.simulation.places import DATABASE


class Promise:
    def __init__(self, world):
        self._world = world
        self._deadlines = []
        self._faults = defaultdict(list)
        self._damaged = defaultdict(set)  # by stream and place: the keys that it lacks

    def expect_delivered(self, but=()):
        """All that is acknowledged by now must be in its sinks now, but for these streams."""
        self._deadlines.append((self._world.machine.note("all is delivered"), but))

    def verify(self):
        world = self._world
        stored = {url: self._by_key(url, list(place.rows())) for url, place in world.places.items()}
        letters = self._dead_letters()
        self._check_resends(letters, stored[DATABASE])
        stored[DATABASE] |= {key: letter._replace(since=0) for key, letter in letters.items()}
        for request in world.clients.requests:
            self._check_request(request, stored)
        self._check_count()
        for fault, key in world.marks.faults(stored):
            self._faults[fault].append(key)
        self._faults["never complete"] += world.marks.lakes_left_behind()
        if world.disk.used_bytes():
            self._faults["segments left"] += world.disk.files
        if faults := {kind: found for kind, found in self._faults.items() if found}:
            raise PromiseBroken(faults)

    def _by_key(self, url, rows):
        sent = {k: (r.stream, e) for r in self._world.clients.requests for k, e in r.events.items()}
        rows = [row for row in rows if row.stream != "dead_letters"]
        ids, damaged = {row.id: row.data["key"] for row in rows}, self._world.damage.keys
        # A resend of a damaged event is let through, though a try may have stored it unnoticed.
        copies = Counter((k := r.data["key"], k in damaged and r.received_at) for r in rows)
        self._faults["repeated"] += [f"{key} in {url}" for (key, _), n in copies.items() if n > 1]
        self._faults["never sent"] += [r for r in rows if sent[r.data["key"]] != (r.stream, r.data)]
        self._faults["ids shared"] += [row.id for row in rows if ids[row.id] != row.data["key"]]
        return {row.data["key"]: row for row in rows}

    def _dead_letters(self):
        """A sink gets an event that it has refused once more for each retry."""
        requests, found = self._world.clients.requests, {}
        tries = {key: len(r.tries_that_may_count) for r in requests for key in r.events}
        for lake in self._world.places.lakes():
            rows = [row for row in lake.rows() if row.stream == "dead_letters"]
            keys = Counter(row.data["event"]["key"] for row in rows)
            self._faults["dead letters repeated"] += [k for k, n in keys.items() if n > tries[k]]
            found |= {row.data["event"]["key"]: row for row in rows}
        return found

    def _check_resends(self, letters, database):
        """A client that sees a dead letter may send the event again, once the cause is gone."""
        world = self._world
        lenient_since = world.places[DATABASE].lenient_since or math.inf
        for request in (r for r in world.clients.requests if r.acknowledged):
            last = request.tries[-1]
            is_routed = [DATABASE] in world.routes.owing(request, last)
            for key in request.events.keys() & letters.keys() - database.keys() - world.damage.keys:
                is_due = last.began_at > max(letters[key].since, lenient_since)
                if is_routed and is_due and last.is_acknowledged:
                    self._faults["resent in vain"].append(key)

    def _check_request(self, request, stored):
        world, faults, keys = self._world, self._faults, request.events.keys()
        anywhere = {key for key in keys if any(key in rows for rows in stored.values())}
        if not request.tries_that_may_count:
            faults["stored though refused"] += anywhere
        if world.routes.any_given_up:  # perhaps with dead letters in its backlog
            anywhere = keys
        if not request.acknowledged:
            if anywhere and keys - anywhere - world.damage.keys:
                faults["stored in part"] += keys
            return
        self._note_missing(keys - anywhere, request.stream, "any")
        for places in world.routes.owing(request):
            for key in keys:
                rows = [stored[url][key] for url in places if key in stored.get(url, ())]
                if not rows and not (world.routes.any_given_up and DATABASE in places):
                    self._note_missing({key}, request.stream, places[-1])
                elif rows and min(row.since for row in rows) > self._deadline(request):
                    faults["held up"] += {key} - world.damage.keys  # a retry may come later

    def _note_missing(self, keys, stream, place):
        self._faults["lost"] += [f"{key} for {place}" for key in keys - self._world.damage.keys]
        self._damaged[stream, place] |= keys & self._world.damage.keys

    def _deadline(self, request):
        ended_at = request.acknowledged.ended_at
        due = (at for at, but in self._deadlines if at > ended_at and request.stream not in but)
        return min(due, default=math.inf)

    def _check_count(self):
        """The count is, for each stream, that of the sink that lacks the most."""
        world, totals = self._world, self._world.machine.totals
        counted = total_damage(world.disk).lost_events
        most = {stream: keys for (stream, _), keys in sorted(self._damaged.items(), key=_size)}
        missing = sorted(key for keys in most.values() for key in keys)
        totals["events lost to damage"] += len(missing)
        if counted < (len(missing) if world.damage.all_was_cut else bool(missing)):
            self._faults[f"damaged, where the count is {counted}"] += missing
        # A frame that a power cut or a failed sync tore can't always be told from a damaged one.
        if counted and not (world.damage.strikes or totals["power cuts"] or totals["failed syncs"]):
            self._faults["false alarms"] += world.disk.damage()


def _size(item):
    return len(item[1])
