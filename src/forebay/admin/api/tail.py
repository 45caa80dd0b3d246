"""The live tail, for a bounded number of viewers."""

import asyncio
import contextlib
import re

import msgspec
from aiohttp import web

from forebay.admin.routes import ADMIT_AGAIN, Context, Denied, Route
from forebay.admin.tail import MAX_EVENTS_A_SECOND, send_tail
from forebay.bucket import open_spool
from forebay.errors import Failure, one_line

MAX_VIEWERS = 8


def routes(context: Context) -> list[Route]:
    places = asyncio.Semaphore(MAX_VIEWERS)

    async def tail(request: web.Request) -> web.StreamResponse:
        settings = context.collector.settings
        # Without a choice, it also shows the streams that a later reload adds.
        streams = {context.known_stream(name) for name in request.query.getall("stream", [])}
        rate = request.query.get("rate", str(MAX_EVENTS_A_SECOND))
        if not (re.fullmatch("[0-9]{2,9}", rate) and 10 <= int(rate) <= MAX_EVENTS_A_SECOND):
            raise Denied(400, "bad_request", f"rate must be from 10 to {MAX_EVENTS_A_SECOND}")
        if places.locked():
            raise Denied(503, "overloaded", f"{MAX_VIEWERS} tails are open, which is the limit")
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

        async def write(lines: bytes) -> None:
            request[ADMIT_AGAIN]()
            await response.write(lines)

        async with places:
            with contextlib.suppress(OSError):  # the viewer has left
                await response.prepare(request)
                try:
                    await send_tail(open_spool(settings), streams, int(rate), write)
                except Denied:
                    await response.write(_error_line("the link or token is no longer valid"))
                except (OSError, Failure) as error:
                    await response.write(_error_line(f"cannot read the spool: {one_line(error)}"))
        return response

    return [Route("GET", "/tail", tail)]


def _error_line(message: str) -> bytes:
    return msgspec.json.encode({"error": message}) + b"\n"
