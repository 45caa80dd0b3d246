"""Dead letters by reason, a page of one group's, and a whole one."""

import os
import re
import shlex

import msgspec
from aiohttp import web

from forebay.admin.api._waiting import find_waiting
from forebay.admin.collector import Collector
from forebay.admin.lake_reader import LakeReader
from forebay.admin.routes import Context, Denied, Route, json_reply
from forebay.config.streams import DEAD_LETTERS

_JOBS = "forebay.query.console.dead_letters"


def routes(context: Context) -> list[Route]:
    lake = context.shared(LakeReader)

    async def read(request: web.Request, job: str, *arguments: object) -> bytes:
        hours = _number(request, "hours", digits=5)
        waiting = await find_waiting(context, DEAD_LETTERS)
        body: bytes | None = await lake.call(request, f"{_JOBS}:{job}", waiting, hours, *arguments)
        if not body:
            raise Denied(404, "not_found", "that dead letter was erased, or has expired")
        return body

    async def groups(request: web.Request) -> web.Response:
        found = msgspec.json.decode(await read(request, "groups"))
        return json_reply(found | {"flags": _flags(context.collector, found["lake"])})

    async def page(request: web.Request) -> web.Response:
        micros = _number(request, "before", digits=18)
        after = None if micros is None else (micros, _text(request, "before_id"))
        return web.json_response(body=await read(request, "page", _text(request, "group"), after))

    async def letter(request: web.Request) -> web.Response:
        return web.json_response(body=await read(request, "letter", _text(request, "id")))

    return [
        Route("GET", "/dead-letters", groups),
        Route("GET", "/dead-letters/page", page),
        Route("GET", "/dead-letters/letter", letter),
    ]


def _flags(collector: Collector, lake: str | None) -> str:
    """Those with which a command finds this collector and its dead letters, from any folder."""
    flags = ["--config", collector.file] if os.path.exists(collector.file) else []
    flags += ["--spool", os.path.abspath(collector.settings.spool)]
    flags += ["--lake", lake] if lake else []
    return shlex.join(flags)


def _number(request: web.Request, name: str, digits: int) -> int | None:
    if (text := request.query.get(name)) and not re.fullmatch(f"[0-9]{{1,{digits}}}", text):
        raise Denied(400, "bad_request", f"{name} must be a whole number of up to {digits} digits")
    return int(text) if text else None


def _text(request: web.Request, name: str) -> str:
    if not (text := request.query.get(name)):
        raise Denied(400, "bad_request", f"the parameter {name} is missing")
    return text
