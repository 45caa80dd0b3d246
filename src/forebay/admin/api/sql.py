"""SQL over the lake, for the console. A client cancels its query by hanging up."""

from typing import Literal

import msgspec
from aiohttp import web

from forebay.admin.lake_reader import LakeReader
from forebay.admin.routes import Context, Denied, Route
from forebay.query.console import limits

_JOBS = "forebay.query.console"
_TYPES = {"csv": "text/csv", "json": "application/json"}


class _Asked(msgspec.Struct, forbid_unknown_fields=True):
    sql: str
    download: Literal["csv", "json"] | None = None


def routes(context: Context) -> list[Route]:
    lake = LakeReader(context, limits.RUNNING)  # its own, so that no query holds up another view

    async def tables(request: web.Request) -> web.Response:
        body = await lake.call(request, f"{_JOBS}.tables:list_tables", await lake.flush())
        return web.json_response(body=body)

    async def query(request: web.Request) -> web.Response:
        asked = await _read(request)
        warnings = await lake.flush()
        if not asked.download:
            body = await lake.call(request, f"{_JOBS}.answers:answer", asked.sql, warnings)
            return web.json_response(body=body)
        body = await lake.call(request, f"{_JOBS}.answers:download", asked.sql, asked.download)
        headers = {"Content-Disposition": f'attachment; filename="query.{asked.download}"'}
        kind = _TYPES[asked.download]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=headers)

    return [Route("GET", "/sql/tables", tables), Route("POST", "/sql", query)]


async def _read(request: web.Request) -> _Asked:
    if len(body := await request.read()) > limits.REQUEST_BYTES:
        raise Denied(413, "too_large", f"the SQL is over {limits.REQUEST_BYTES:,} bytes")
    try:
        return msgspec.json.decode(body, type=_Asked)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise Denied(400, "bad_request", f'send {{"sql": "SELECT …"}}: {error}') from None
