"""Where the events are that a stream's lake still lacks, for the console to show them."""

from forebay.config import Settings
from forebay.config.values import MIB
from forebay.spool.cuts import Waiting
from forebay.spool.ledger import Ledger

_MOST_CUTS = 2000
_MOST_BYTES = 256 * MIB  # of spans, which hold other streams' events too


def find_waiting(settings: Settings, ledger: Ledger, stream: str) -> Waiting:
    """It runs between delivery's steps, so its work is bounded whatever the backlog."""
    takers = {name: sink for name, sink in settings.sinks.items() if sink.takes(stream)}
    lakes = (name for name, sink in takers.items() if sink.is_lasting_lake)
    sink = next(lakes, None) or next(iter(takers), "")
    if not (first_cut := ledger.cursors.first_needed(sink).get(stream)):
        return Waiting(0, [])
    waiting, size = Waiting(ledger.cursors.backlog(sink)[stream].events, []), 0
    for cut in ledger.cuts.latest_with(stream, first_cut, _MOST_CUTS):
        spans = ledger.cuts.spans(cut, cut)
        waiting.spans.extend(spans)
        if (size := size + sum(span.end - span.start for span in spans)) > _MOST_BYTES:
            break
    return waiting
