"""Asks delivery where a stream's undelivered events are."""

import asyncio

from forebay.admin.routes import Context
from forebay.errors import Failure
from forebay.spool.cuts import Waiting

_SECONDS = 3


async def find_waiting(context: Context, stream: str) -> Waiting | None:
    """None if it doesn't answer."""
    try:
        waiting: Waiting = await asyncio.wait_for(
            context.collector.delivery.call("waiting", stream), _SECONDS
        )
    except (Failure, TimeoutError):
        return None
    return waiting
