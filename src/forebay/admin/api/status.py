"""The status, as JSON and as metrics."""

from aiohttp import web

from forebay.admin.public import public
from forebay.admin.routes import Access, Context, Route, json_reply, sees_events


def routes(context: Context) -> list[Route]:
    async def status(request: web.Request) -> web.Response:
        whole = await context.monitor.status()
        return json_reply(whole if sees_events(request) else public(whole))

    async def metrics(request: web.Request) -> web.Response:
        from forebay.admin.metrics import render  # a collector that nobody scrapes never loads it

        body = render(await context.monitor.status())
        kind = "text/plain; version=0.0.4; charset=utf-8"
        return web.Response(body=body, headers={"Content-Type": kind})

    return [
        Route("GET", "/status", status, Access.STATUS),
        Route("GET", "/metrics", metrics, Access.ANYONE),
    ]
