"""A spool in a bucket. docs/spool-format.md describes its objects, and why they are safe.

Each writer appends to a log, which the sequencer reads as a segment. A ledger says how far its
logs are delivered. It has one owner at a time, who works on a copy and saves it before anything
that others can see. So a ledger is like a disk that any collector can mount.
"""

from forebay.config import Settings
from forebay.spool.base import Spool
from forebay.spool.disk import Disk


def open_spool(settings: Settings) -> Spool:
    """Of either kind. It makes no request."""
    if not settings.spool_url:
        # A lone lake reads each byte once, a flush later. That costs less than caching it so long.
        kinds = [sink.kind for sink in settings.sinks.values()]
        return Disk(settings.spool, cached=kinds != ["lake"])
    from forebay.bucket.spool import BucketSpool  # a store's client is slow to load

    return BucketSpool(settings)
