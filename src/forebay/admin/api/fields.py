"""A stream's fields, with their types and misfits."""

from aiohttp import web

from forebay.admin.api._waiting import find_waiting
from forebay.admin.lake_reader import LakeReader
from forebay.admin.routes import Context, Route
from forebay.config.streams import EVENTS


def routes(context: Context) -> list[Route]:
    lake = context.shared(LakeReader)

    async def fields(request: web.Request) -> web.Response:
        stream = context.known_stream(request.query.get("stream", EVENTS))
        waiting = await find_waiting(context, stream)
        body = await lake.call(request, "forebay.query.console.fields:describe", waiting, stream)
        return web.json_response(body=body)

    return [Route("GET", "/fields", fields)]
