"""What a visitor may see, so that the console can say why something is locked."""

from aiohttp import web

from forebay.admin.routes import VISITOR, Access, Context, Route, json_reply


def routes(context: Context) -> list[Route]:
    async def access(request: web.Request) -> web.Response:
        visitor = request[VISITOR]
        return json_reply(
            {
                "secret": visitor.secret,
                "admin_token": bool(context.collector.settings.admin_token),
                "status": visitor.access >= Access.STATUS,
                "events": visitor.access >= Access.EVENTS,
            }
        )

    return [Route("GET", "/access", access, Access.PAGE)]
