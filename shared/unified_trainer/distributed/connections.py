"""The TCP connections between rank 0 and each other rank, which carry lines of JSON."""

import json
import logging
import secrets
import socket
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import Any

from unified_trainer.distributed.addresses import family_of
from unified_trainer.distributed.gathering import GatherArrays, broadcast, gather_number

log = logging.getLogger(__name__)

SILENCE_SECONDS = 60
"""The time after which a machine that answers nothing counts as lost."""
_PROBES = 6
_CONNECT_SECONDS = 20


class Connection:
    """A connection that breaks if the other machine is silent for `SILENCE_SECONDS`.

    The two kernels probe each other, so it makes no difference how busy the processes are. They do so only
    while no data is on its way, which is why there is a second socket that stays `idle`.
    """

    def __init__(self, for_messages: socket.socket, idle: socket.socket) -> None:
        self._sockets = for_messages, idle
        self._lines = for_messages.makefile("rb")
        self._sending = threading.Lock()
        self._is_silent = False
        self.address: str = idle.getpeername()[0]
        """The address of the other end."""
        for one in self._sockets:
            _keep_alive(one)

    def send(self, **message: Any) -> None:
        """Send a message, from any thread. Only `messages` reports a broken connection."""
        with self._sending, suppress(OSError):
            self._sockets[0].sendall(json.dumps(message).encode() + b"\n")

    def messages(self) -> Iterator[dict[str, Any]]:
        """Yield what arrives until the other end closes. Raises `OSError` if it falls silent."""
        threading.Thread(target=self._close_on_silence, daemon=True).start()
        with self._lines, suppress(ConnectionError):
            yield from (json.loads(line) for line in self._lines if line.endswith(b"\n"))
        if self._is_silent:
            raise TimeoutError

    def close(self) -> None:
        for one in self._sockets:
            with suppress(OSError):
                one.shutdown(socket.SHUT_RDWR)  # This also wakes the thread that reads.
            one.close()

    def _close_on_silence(self) -> None:
        try:
            with suppress(ConnectionError):
                self._sockets[1].recv(1)
        except OSError:
            self._is_silent = True
            self.close()


def _keep_alive(connected: socket.socket) -> None:
    interval = max(1, SILENCE_SECONDS // _PROBES)
    options = {
        "TCP_NODELAY": 1,
        "TCP_KEEPIDLE": interval,
        "TCP_KEEPALIVE": interval,  # macOS's name for the one above
        "TCP_KEEPINTVL": interval,
        "TCP_KEEPCNT": _PROBES - 1,
    }
    connected.settimeout(None)
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in options.items():
        if hasattr(socket, name):
            connected.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


def connect(rank: int, address: str, gather: GatherArrays) -> dict[int, Connection]:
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
        address, port, token = broadcast(invitation, gather).split()
        connections = {}
        if rank:
            with suppress(OSError):
                sockets = (_call(address, int(port), greeting) for greeting in _greetings(token, rank))
                connections[0] = Connection(*sockets)
        has_come = gather_number(gather, int(rank == 0 or bool(connections)))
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


def _greetings(token: str, rank: int) -> list[bytes]:
    """Return what a rank sends first on each of its two sockets."""
    return [f"{token} {rank:08} {index}".encode() for index in range(2)]


def _call(address: str, port: int, greeting: bytes) -> socket.socket:
    connected = socket.create_connection((address, port), _CONNECT_SECONDS)
    connected.sendall(greeting)
    return connected


def _accept(server: socket.socket, token: str, ranks: list[int]) -> dict[int, Connection]:
    """Take the connections of these ranks, which are waiting already, and drop any others."""
    greetings = {rank: _greetings(token, rank) for rank in ranks}
    expected = {greeting for pair in greetings.values() for greeting in pair}
    sockets = {}
    server.settimeout(_CONNECT_SECONDS)
    with suppress(TimeoutError):
        while expected:
            connected, _ = server.accept()
            connected.settimeout(_CONNECT_SECONDS)
            greeting = b""
            with suppress(OSError):
                greeting = connected.recv(len(_greetings(token, 0)[0]))
            if greeting in expected:
                expected.remove(greeting)
                sockets[greeting] = connected
            else:
                connected.close()
    whole = {rank: pair for rank, pair in greetings.items() if expected.isdisjoint(pair)}
    return {rank: Connection(*(sockets[greeting] for greeting in pair)) for rank, pair in whole.items()}
