"""Talking to TVM's RPC tracker. TVM's own client waits without end, for a tracker or a device."""

import contextlib
import json
import re
import select
import socket
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from tvmdeploy.devices import link
from tvmdeploy.errors import DeviceError, UsageError
from tvmdeploy.options import DEFAULT_TRACKER_PORT
from tvmdeploy.rpc.connection import receive

Address = tuple[str, int]

_MAGIC = struct.pack("<i", 0x2F271)
_PUT, _REQUEST, _UPDATE_INFO, _SUMMARY, _PENDING_KEYS = 3, 4, 5, 6, 7
_LONGEST_MESSAGE_BYTES = 1 << 24
_PRIORITY = 1


def parse_tracker(text: str) -> Address:
    match = re.fullmatch(r"(?:\[([0-9a-fA-F:]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text)
    port = int(match[3] or DEFAULT_TRACKER_PORT) if match else 0
    if not (match and 0 < port < 65536):
        raise UsageError(f"the RPC tracker is {text!r}. Give HOST or HOST:PORT.")
    return match[1] or match[2], port


def check_key(key: str | None) -> str:
    # The protocol splits keys at colons and spaces.
    if key is None or not re.fullmatch(r"[^\s:]{1,200}", key):
        raise UsageError(
            f"the RPC key is {key!r}. Give --rpc-key the name that the devices are registered "
            "under, without spaces or colons."
        )
    return key


@dataclass(frozen=True)
class Summary:
    """Each key's servers as they described themselves, and how many of them are free."""

    servers: dict[str, list[dict[str, Any]]]
    free: dict[str, int]

    def __str__(self) -> str:
        keys = [
            f"{key!r} ({self.free.get(key, 0)} of {len(servers)} free)"
            for key, servers in sorted(self.servers.items())
        ]
        return f"Its keys: {', '.join(keys)}." if keys else "It has no devices at all."


class TrackerClient:
    """One connection. Every failure is a DeviceError, after which it is of no more use."""

    def __init__(self, address: Address) -> None:
        self.name = f"the RPC tracker at {address[0]}:{address[1]}"
        with self._explained(), contextlib.ExitStack() as on_failure:
            self._socket = socket.create_connection(address, link.SILENCE_S)
            on_failure.callback(self._socket.close)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self._socket.sendall(_MAGIC)
            if receive(self._socket, len(_MAGIC)) != _MAGIC:
                raise ConnectionError("what answers there is not a tracker")
            on_failure.pop_all()
        # The address under which the tracker sees us.
        self.own_host: str = self._socket.getsockname()[0]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Also withdraws what was offered or requested."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def summary(self) -> Summary:
        with self._explained():
            _, status = self._ask(_SUMMARY)
            servers: dict[str, list[dict[str, Any]]] = {}
            for server in status["server_info"]:
                servers.setdefault(server["key"].partition(":")[2], []).append(server)
            return Summary(servers, {key: row["free"] for key, row in status["queue_info"].items()})

    def request(self, key: str) -> None:
        """Join the queue for a server. `granted` brings the answer."""
        with self._explained():
            self._send(_REQUEST, key, "", _PRIORITY)

    def granted(self, timeout_s: float) -> tuple[Address, str] | None:
        """A server's address and the key that admits us there, or None if there is none yet."""
        with self._explained():
            poller = select.poll()
            poller.register(self._socket, select.POLLIN)
            if not poller.poll(timeout_s * 1000):
                return None
            _, (host, port, match_key) = self._receive()
            return (str(host), int(port)), str(match_key)

    def introduce(self, key: str, host: str | None, port: int, **details: object) -> None:
        """A `host` of None stands for the address that this connection comes from."""
        with self._explained():
            self._ask(_UPDATE_INFO, {"key": f"server:{key}", "addr": [host, port], **details})

    def offer(self, key: str, host: str | None, port: int, match_key: str) -> None:
        with self._explained():
            self._ask(_PUT, key, [port, match_key], host)

    def is_on_offer(self, match_key: str) -> bool:
        with self._explained():
            return match_key in self._ask(_PENDING_KEYS)

    def _ask(self, *message: object) -> Any:
        self._send(*message)
        return self._receive()

    def _send(self, *message: object) -> None:
        text = json.dumps(message).encode()
        self._socket.sendall(struct.pack("<i", len(text)) + text)

    def _receive(self) -> Any:
        (size,) = struct.unpack("<I", receive(self._socket, 4))
        if size > _LONGEST_MESSAGE_BYTES:
            raise ValueError(f"it sent a message of {size} bytes")
        return json.loads(receive(self._socket, size))

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, LookupError, TypeError, ValueError) as error:
            raise DeviceError(
                f"cannot reach {self.name} ({error}). Check the address, or start one there: "
                "python -m tvm.exec.rpc_tracker --host 127.0.0.1"
            ) from error
