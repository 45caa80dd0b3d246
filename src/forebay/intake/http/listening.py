"""Accepts connections, several in each turn of the loop, since a busy loop's turns are long."""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

ACCEPTS_A_TURN = 16
HANDSHAKE_SECONDS = 15.0

Factory = Callable[[], asyncio.Protocol]
Certificate = Callable[[], ssl.SSLContext | None]  # the current one, which a reload may renew
Stop = Callable[[], None]


async def accept_plain(listener: socket.socket, factory: Factory) -> Stop:
    """libuv accepts one connection a turn from each descriptor, so it gets several."""
    loop = asyncio.get_running_loop()
    with listener:
        servers = [
            await loop.create_server(factory, sock=listener.dup(), backlog=socket.SOMAXCONN)
            for _ in range(ACCEPTS_A_TURN)
        ]

    def stop() -> None:
        for server in servers:
            server.close()

    return stop


def accept_tls(
    listener: socket.socket, factory: Factory, certificate: Certificate, max_handshakes: int
) -> Stop:
    """By hand, for the loop would let unfinished handshakes take every descriptor."""
    loop = asyncio.get_running_loop()
    handshakes: dict[asyncio.Task[None], None] = {}  # oldest first

    async def shake_hands(client: socket.socket) -> None:
        with contextlib.suppress(OSError):
            await loop.connect_accepted_socket(
                factory, client, ssl=certificate(), ssl_handshake_timeout=HANDSHAKE_SECONDS
            )

    def accept() -> None:
        with contextlib.suppress(OSError):  # usually, no one else is waiting
            for _ in range(min(ACCEPTS_A_TURN, max_handshakes)):
                task = loop.create_task(shake_hands(listener.accept()[0]))
                task.add_done_callback(lambda done: handshakes.pop(done, None))
                handshakes[task] = None
                if len(handshakes) > max_handshakes:
                    del handshakes[oldest := next(iter(handshakes))]
                    oldest.cancel()

    def stop() -> None:
        loop.remove_reader(listener)
        listener.close()

    listener.setblocking(False)
    listener.listen(socket.SOMAXCONN)
    loop.add_reader(listener, accept)
    return stop
