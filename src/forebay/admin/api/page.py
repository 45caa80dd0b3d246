"""The console's page and its files. They hold no data, so they need no secret."""

import functools
from importlib.util import find_spec
from pathlib import Path

from aiohttp import web

from forebay.admin.routes import Access, Context, Route

_ASSETS = Path(__file__).parents[1] / "dashboard"
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
# Plotly adds its rules to an empty <style>, which this hash of no text allows.
_EMPTY_STYLE = "'sha256-47DEQpj8HBSa+/TImW+5JCeuQeRkm5NMpJWZG3hSuFU='"
_POLICY = (
    f"default-src 'none'; script-src 'self'; style-src 'self' {_EMPTY_STYLE}; "
    "connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types default"
)


def routes(context: Context) -> list[Route]:
    return [Route("GET", path, _send, Access.PAGE) for path in ("/", "/assets/{name:.+}")]


async def _send(request: web.Request) -> web.FileResponse:
    """In pieces from the disk, so that the chart library's megabytes never stay in memory."""
    path = _files().get(request.match_info.get("name", "page.html"))
    if not path:
        raise web.HTTPNotFound
    headers = {
        "Cache-Control": "no-cache",  # kept by the browser, which asks whether it has changed
        "Content-Security-Policy": _POLICY,
        "Content-Type": f"{_TYPES[path.suffix]}; charset=utf-8",
        "Vary": "Accept-Encoding",
    }
    response = web.FileResponse(path, headers=headers)
    response.enable_compression()
    return response


@functools.cache
def _files() -> dict[str, Path]:
    """All that may be asked for, by name. Plotly's package is found, and never imported."""
    ours = (path for path in _ASSETS.rglob("*") if path.suffix in _TYPES)
    files = {path.relative_to(_ASSETS).as_posix(): path for path in ours}
    plotly = find_spec("plotly")
    assert plotly and plotly.origin
    return files | {"plotly.js": Path(plotly.origin).parent / "package_data/plotly.min.js"}
