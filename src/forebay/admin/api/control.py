"""What commands ask a running collector to do."""

import asyncio

from aiohttp import web

from forebay.admin.client import FLUSH_SECONDS
from forebay.admin.routes import Access, Context, Denied, Route, json_reply
from forebay.errors import BadSettings, Failure


def routes(context: Context) -> list[Route]:
    collector = context.collector

    async def flush(request: web.Request) -> web.Response:
        return json_reply(await collector.delivery.call("flush", FLUSH_SECONDS))

    async def release(request: web.Request) -> web.Response:
        """Lets go of what may hold an erased value: the open segments, examples and addresses."""
        closing = (intake.call("close_segment") for intake in collector.intakes)
        await asyncio.gather(*closing, collector.delivery.call("forget_examples"))
        await context.monitor.forget_private()
        return json_reply({})

    async def reload(request: web.Request) -> web.Response:
        try:
            return json_reply({"changed": await collector.reload()})
        except BadSettings as error:
            raise Denied(422, "bad_settings", str(error)) from None

    async def replay(request: web.Request) -> web.Response:
        body = await request.read()
        for intake in context.monitor.intakes * 3:  # a busy one may be late
            await intake.refresh()
            if intake.current:
                replayed = await intake.child.call("replay", body)
                if replayed.for_sinks:
                    replayed = await collector.delivery.call("replay", replayed)
                return json_reply(replayed)
        raise Failure("no intake process answers")

    handlers = {"/flush": flush, "/release": release, "/reload": reload, "/replay": replay}
    return [Route("POST", path, handler, Access.CONTROL) for path, handler in handlers.items()]
