"""The console's own files."""

from aiohttp import web

from forebay.admin import dashboard
from forebay.admin.routes import Access, Context, Route


def routes(context: Context) -> list[Route]:
    return [Route("GET", "/", _page, Access.PAGE)]


async def _page(request: web.Request) -> web.Response:
    html, policy = dashboard.page()
    headers = {"Content-Security-Policy": policy}
    return web.Response(text=html, content_type="text/html", headers=headers)
