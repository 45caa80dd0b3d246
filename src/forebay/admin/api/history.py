"""The last day's figures, and what changed state."""

import re

from aiohttp import web

from forebay.admin.history import FINE_SECONDS, MAX_SECONDS
from forebay.admin.routes import Access, Context, Denied, Route, json_reply


def routes(context: Context) -> list[Route]:
    async def history(request: web.Request) -> web.Response:
        seconds = request.query.get("seconds", str(FINE_SECONDS))
        if not (re.fullmatch("[0-9]{1,9}", seconds) and 1 <= int(seconds) <= MAX_SECONDS):
            raise Denied(400, "bad_request", f"seconds must be from 1 to {MAX_SECONDS}")
        return json_reply(context.monitor.past(int(seconds)))

    return [Route("GET", "/history", history, Access.STATUS)]
