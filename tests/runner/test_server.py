"""`rtvm --serve` by itself, on loopback: its keys, its sessions, and packets that make no sense."""

import contextlib
import random
import socket
import struct
import subprocess
from pathlib import Path

import pytest

from tests.rig import PATIENCE_S, wait_until
from tests.rpc import samples
from tvmdeploy.errors import DeviceError
from tvmdeploy.rpc import TrialError, Worker, wire
from tvmdeploy.rpc.connection import Connection
from tvmdeploy.rpc.wire import Code, RemoteTensor


class Server:
    def __init__(self, process, folder):
        self.process, self.folder = process, folder
        host, _, port = self.hear("listening").partition(":")
        self.address = (host, int(port))

    def hear(self, word):
        while not (line := self.process.stdout.readline()).startswith(word):
            assert line, "the server has ended"
        return line.split()[-1]

    def connect(self, session_s=PATIENCE_S):
        return contextlib.closing(Connection(self.address, self.hear("ready"), session_s))

    def assert_serves(self):
        with self.connect() as connection:
            samples.assert_adds(Worker(connection, {}), samples.adder(self.folder.parent / "a.tar"))


@pytest.fixture
def server(rtvm, tmp_path):
    folder = tmp_path / "server"
    folder.mkdir()
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([rtvm.program, "--serve=0"], cwd=folder, **streams) as process:
        yield Server(process, folder)
    assert process.returncode == 0
    assert not list(folder.iterdir())


def test_a_key_admits_one_client_once(server):
    assert server.address[0] == "127.0.0.1"
    key = server.hear("ready")
    assert len(bytes.fromhex(key)) == 16
    for wrong in ("", key[:-1], key + "0", f"{key}:"):
        with pytest.raises(OSError, match="refused the key"):
            Connection(server.address, wrong, 5)
    Connection(server.address, f"phone:{key}", 5).close()
    with pytest.raises(OSError, match="refused the key"):
        Connection(server.address, key, 5)
    server.assert_serves()


def test_strangers_do_not_use_up_the_key(server):
    greetings = [b"", b"GET / HTTP/1.1\r\n\r\n", struct.pack("<ii", wire.MAGIC, -1)]
    greetings.append(struct.pack("<ii", wire.MAGIC, 1 << 20) + b"client:")
    for greeting in greetings:
        with socket.create_connection(server.address) as stranger:
            stranger.sendall(greeting)
    with socket.create_connection(server.address):  # This one stays, and says nothing.
        server.assert_serves()


def call(*values):
    return wire.packet(Code.GET_GLOBAL_FUNCTION, *values)


def test_malformed_requests_are_refused_and_the_session_goes_on(server):
    huge = RemoteTensor(0, "float32", (1 << 40, 1 << 40))
    with server.connect() as connection:
        allocate = wire.request_packet(Code.ALLOCATE_TENSOR, RemoteTensor(0, "uint8", (64,)), None)
        (address,) = connection.exchange([allocate])
        block = RemoteTensor(address, "uint8", (64,))
        refusals = [
            (wire.packet(99, struct.pack("<i", 0)), "code 99 is unknown"),
            (wire.packet(Code.CALL), "truncated"),
            (wire.call_packet(12345), "handle 12345 is unknown"),
            (wire.packet(Code.INIT_SERVER, struct.pack("<Q", 3), b"9.9"), "protocol version"),
            (call(struct.pack("<i", -1)), "-1 arguments"),
            (call(struct.pack("<i", 1 << 30)), "arguments"),
            (call(struct.pack("<ii", 1, 999)), "unknown type 999"),
            (call(struct.pack("<iiQ", 1, 8, 1 << 63)), "truncated"),
            (call(struct.pack("<iiQiii", 1, 7, 0, 1, 0, -1)), "dimensions"),
            (wire.request_packet(Code.GET_GLOBAL_FUNCTION, 5), "wrong type"),
            (wire.request_packet(Code.ALLOCATE_TENSOR, huge, None), "impossible size"),
            (wire.read_packet(block, 65), "not allocated"),
            (wire.read_packet(block, (1 << 64) - 1), "not allocated"),
            (wire.read_packet(RemoteTensor(8, "uint8", (1,)), 1), "not allocated"),
            (
                wire.write_packet(RemoteTensor(address + 60, "uint8", (8,)), bytes(8)),
                "not allocated",
            ),
        ]
        for packet, reason in refusals:
            with pytest.raises(TrialError, match=reason):
                connection.exchange([packet])
        copies = [wire.write_packet(block, bytes(range(64))), wire.read_packet(block, 64)]
        assert connection.exchange(copies)[1] == bytes(range(64))


def test_mutated_requests_never_end_the_session(server):
    dice = random.Random(0)
    with server.connect() as connection:
        tensor = RemoteTensor(4096, "float32", (2, 3))
        originals = [
            wire.init_packet(),
            wire.write_packet(tensor, bytes(24)),
            wire.read_packet(tensor, 24),
            wire.request_packet(Code.COPY_AMONG_REMOTE, tensor, tensor, wire.NullPointer()),
            wire.request_packet(Code.GET_GLOBAL_FUNCTION, "name", 1, True, None, b"bytes"),
        ]
        for _ in range(2000):
            original = dice.choice(originals)
            body = bytearray(original[12:])
            body[dice.randrange(len(body))] = dice.choice([0, 1, 7, 127, 128, 255])
            size = dice.choice([len(body), dice.randrange(len(body))])
            with contextlib.suppress(TrialError):
                connection.exchange([wire.packet(original[8], bytes(body[:size]))])
        assert connection.function("tvmdeploy.run")


@pytest.mark.parametrize("size", [3, wire.MAX_PACKET_BYTES + 1, (1 << 64) - 1])
def test_an_impossible_length_ends_only_that_session(server, size):
    with server.connect() as connection:
        with pytest.raises(TrialError, match=f"bytes, not {size}"):
            connection.exchange([struct.pack("<Q", size)])
        with pytest.raises(DeviceError, match="lost the connection"):
            connection.start([])
    server.assert_serves()


def test_uploads_stay_in_a_folder_of_their_own(server):
    with server.connect() as connection:
        connection.call("tvm.rpc.server.upload", "../../escaped", b"text")
        (upload,) = server.folder.parent.rglob("escaped")
        assert upload.parent.parent == server.folder
        assert upload.parent.stat().st_mode & 0o777 == 0o700
        with pytest.raises(TrialError, match="Cannot write"):
            connection.call("tvm.rpc.server.upload", "..", b"text")
    with server.connect() as connection, pytest.raises(TrialError, match="escaped"):
        connection.call("tvm.rpc.server.download", "escaped")


def test_a_session_expires(server):
    with server.connect(session_s=0.05) as connection:
        key = server.hear("ready")
        with pytest.raises(TrialError, match="expired") as caught:
            connection.start([])
    assert caught.value.timed_out
    Connection(server.address, key, 5).close()


def test_a_client_that_leaves_takes_its_hung_kernel_along(server, tmp_path):
    package = samples.one_kernel(tmp_path / "hang.tar", "hang")
    children = Path(f"/proc/{server.process.pid}/task/{server.process.pid}/children")
    with server.connect(session_s=10_000) as connection:
        Worker(connection, {})
        for name, span in package.members.items():
            with span.open() as file:
                connection.call("tvm.rpc.server.upload", name, file.read())
        arguments = [10_000_000, *package.members, "", "--model=hang", "--device=cpu"]
        connection._send([connection.call_packet("tvmdeploy.run", *arguments)])
        assert children.read_text()
    wait_until(lambda: not children.read_text())
    server.assert_serves()


def test_the_stock_client(server, tmp_path):
    from tvm import rpc

    library = samples.stock_library(tmp_path / "stock.so")
    samples.assert_stock_client_works(rpc.connect(*server.address, server.hear("ready")), library)


@pytest.mark.parametrize("address", ["@", "70000", "localhost:1", "1.2.3:4", "@" + "x" * 200])
def test_a_bad_address(rtvm, address):
    assert "--serve takes" in rtvm.error_of(rtvm.call(f"--serve={address}"), code=2)
