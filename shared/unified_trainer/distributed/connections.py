"""The TCP connections between rank 0 and each other rank, which carry lines of JSON."""

import json
import logging
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from typing import Any

from unified_trainer.distributed.addresses import family_of

log = logging.getLogger(__name__)

SILENCE_SECONDS = 60
"""The time after which a machine that answers nothing counts as lost."""
_PROBES = 6
_CONNECT_SECONDS = 20

Gather = Callable[[int], list[int]]
"""An all-gather of one 32-bit integer from each process, by rank."""


class Connection:
    """A connection that breaks if the other machine is silent for `SILENCE_SECONDS`.

    The two kernels probe each other, so it makes no difference how busy the processes are.
    """

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._lines = connected, connected.makefile("rb")
        self._sending = threading.Lock()
        self.address: str = connected.getpeername()[0]
        """The address of the other end."""
        interval = max(1, SILENCE_SECONDS // _PROBES)
        options = {
            "TCP_NODELAY": 1,
            "TCP_KEEPIDLE": interval,
            "TCP_KEEPALIVE": interval,  # macOS's name for the one above
            "TCP_KEEPINTVL": interval,
            "TCP_KEEPCNT": _PROBES - 1,
            "TCP_USER_TIMEOUT": 1000 * SILENCE_SECONDS,  # Linux does not probe while data is on its way.
        }
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in options.items():
            if hasattr(socket, name):
                connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def send(self, **message: Any) -> None:
        """Send a message, from any thread. Only `messages` reports a broken connection."""
        with self._sending, suppress(OSError):
            self._socket.sendall(json.dumps(message).encode() + b"\n")

    def messages(self) -> Iterator[dict[str, Any]]:
        """Yield what arrives until the other end closes. Raises `OSError` if it falls silent."""
        self._socket.settimeout(None)
        with self._lines, suppress(ConnectionError):
            yield from (json.loads(line) for line in self._lines if line.endswith(b"\n"))

    def close(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This also wakes the thread that reads.
        self._socket.close()


def connect(rank: int, address: str, gather: Gather) -> dict[int, Connection]:
    """Return rank 0's connections to the others by rank, or another rank's to rank 0. All ranks call it.

    Rank 0 listens at its `address` only until they have come, and lets in only those who know its token.
    """
    with ExitStack() as stack:
        invitation = b""
        if rank == 0:
            server = stack.enter_context(
                socket.create_server((address, 0), family=family_of(address), backlog=socket.SOMAXCONN)
            )
            invitation = f"{address} {server.getsockname()[1]} {secrets.token_hex(16)}".encode()
        address, port, token = _broadcast(invitation, gather).split()
        connections = {}
        if rank:
            with suppress(OSError):
                connected = socket.create_connection((address, int(port)), _CONNECT_SECONDS)
                connected.sendall(_greeting(token, rank))
                connections[0] = Connection(connected)
        has_come = gather(int(rank == 0 or bool(connections)))
        if rank:
            return connections
        connections = _accept(server, token, [other for other, flag in enumerate(has_come) if other and flag])
    if absent := [other for other in range(1, len(has_come)) if other not in connections]:
        log.warning(
            "Rank 0 cannot be reached at %s, port %s, by rank %s. So it does their part of checking and "
            "mirroring, and does not notice at once if they are lost. Allow TCP between the machines.",
            *(address, port, ", ".join(map(str, absent))),
        )
    return connections


def _greeting(token: str, rank: int) -> bytes:
    return f"{token}{rank:08}".encode()


def _accept(server: socket.socket, token: str, ranks: list[int]) -> dict[int, Connection]:
    """Take the connections of these ranks, which are waiting already, and drop any others."""
    expected = {_greeting(token, rank): rank for rank in ranks}
    connections = {}
    server.settimeout(_CONNECT_SECONDS)
    with suppress(TimeoutError):
        while expected:
            connected, _ = server.accept()
            connected.settimeout(_CONNECT_SECONDS)
            greeting = b""
            with suppress(OSError):
                greeting = connected.recv(len(_greeting(token, 0)))
            if greeting in expected:
                connections[expected.pop(greeting)] = Connection(connected)
            else:
                connected.close()
    return connections


def _broadcast(content: bytes, gather: Gather) -> str:
    """Return rank 0's ASCII text on every rank, four characters at a time."""
    starts = range(0, gather(len(content))[0], 4)
    words = [gather(int.from_bytes(content[start : start + 4].ljust(4)))[0] for start in starts]
    return b"".join(word.to_bytes(4) for word in words).decode()
