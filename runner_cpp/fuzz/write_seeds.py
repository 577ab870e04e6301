"""Writes each harness's seeds into the folder named on the command line.

Every CRC-32 in them is zero, which is what stand_ins.cc computes.
"""

import io
import json
import re
import struct
import subprocess
import sys
import tarfile
import tempfile
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from tests.runner import open_packages
from tests.runner.generating_packages import accumulator, language_model
from tests.runner.opencl.packages import OpenClGraph, add_on_device, doubling_loop
from tests.runner.packages import (
    Graph,
    add_bias,
    call_counter,
    deriving,
    identity,
    params_file,
    three_methods,
)
from tvmdeploy.package.checksums import own_checksum

Value = int | str | bytes  # An argument of a call. Bytes are encoded already.


def open_graphs() -> Iterator[Graph]:
    yield from (open_packages.open_sum(), open_packages.open_sum(50), open_packages.noise())
    yield from (open_packages.counting_loop(), open_packages.branches(), open_packages.open_trim())
    graph = open_packages.growing_cache()
    half = graph.formula("//", graph.formula("max", "t", 2), 2)
    graph.control("__check", left=half, right=4, relation="<=", message="long", sources=["s"])
    graph.output("part", graph.copy(graph.view(graph.weight("w", np.ones(4, "f4")), [half], 4)))
    yield graph


def json_seeds() -> Iterator[bytes]:
    graph = Graph()
    x = graph.input("x\u00e9\U0001f600\n", "float16", [2, 4])
    view = graph.step("__nop", [x], [("float16", [4], x.storage, 8)])
    rows, length = graph.call("add", view, [("int8", [4]), ("int64", [])])
    graph.output("rows", rows, length)
    packages = [graph.build(), add_bias(), identity(x=("bool", [0])), add_on_device()]
    split = OpenClGraph()
    uploaded = split.on_device(split.copy(split.input("x", "float32", [8])))
    moved = split.step("__copy", [uploaded], [("float32", [8], uploaded.storage, 32)])
    split.output("y", split.copy(split.launch(["scale"], moved, ("float32", [8]))))
    packages.append(split.build(source=""))
    packages += [add_on_device(with_cpu_plan=True).in_format_1(), three_methods()]
    requires = {"cpu_features": ["fma"], "opencl_extensions": ["e"], "runner_features": ["images"]}
    on_device = add_on_device(source="")
    program = on_device.manifest["metadata"]["opencl"]
    packages[-1].add_variant(on_device, requires=requires, opencl=program)
    packages.append(add_on_device(with_cpu_plan=True))
    packages[-1].manifest["metadata"]["opencl"]["extensions"] = ["cl_khr_fp16"]
    packages[-1].manifest["metadata"]["target"]["cpu_features"] = ["avx2"]
    checked = packages[-1].manifest
    checked["metadata"]["checksums"]["mod.json"] = own_checksum(checked, ["target", "plans"])
    packages += [graph.build() for graph in open_graphs()] + [doubling_loop().build(source="")]
    packages += [accumulator(), language_model(source="audio"), deriving((3, 20))]
    for files in packages:
        text = json.dumps(files.manifest, separators=(",", ":"))
        yield re.sub(r'(?<=[_"])[0-9a-f]{8}(?=")', "00000000", text).encode()
    yield b'{"nodes": [true, false, null, -1.5e+3, "\\ud83d\\ude00\\t", {}]}'


def generation_seeds() -> Iterator[bytes]:
    sampling = {"temperature": 0.7, "top_k": 3, "top_p": 9e-1}
    lists = ("stop_tokens", "start_tokens", "suppressed_tokens", "suppressed_first_tokens")
    model = language_model(source="audio", sampling=sampling, **{name: [1, 2] for name in lists})
    yield json.dumps(model.manifest["metadata"]["generation"]).encode()
    limits = {"max_tokens": 2, "seed": 2**64 - 1, "stop_tokens": None, "ignore_stop_tokens": True}
    generate = json.dumps({"op": "generate", **limits, **sampling}).encode() + b"\n"
    for logits in (np.arange(70), [0, 0, -np.inf, 3e38, -3e38]):
        encode = json.dumps({"op": "encode", "samples": len(logits)}).encode() + b"\n"
        yield encode + np.array(logits, "<f4").tobytes() + generate
    yield b'{"op": "append", "tokens": [1]}\n{"op": "rewind", "length": 0}\n\n{"op": "cancel"}'
    yield b'{"op": "encode", "file": "a"}\r\n{"op": "report", "clear": false}\n'


def params_seeds() -> Iterator[bytes]:
    yield params_file({})
    yield params_file({"w": np.ones((2, 3), np.float32), "scalar": np.array(1, np.int64)})
    yield params_file({"empty": np.ones((0, 3), np.uint8)}, align=False)


def npz_seeds() -> Iterator[bytes]:
    dtypes = ["?", "i1", ">i2", "<u4", "<i8", "<u8", "<f2", ">f4", "<f8", "g", ">c8", "G"]
    arrays = [np.arange(6).reshape(2, 3).astype(dtype) for dtype in dtypes]
    arrays += [np.zeros(2, "V2"), np.array(np.inf), np.asfortranarray(np.ones((2, 3, 2), "f4"))]
    for choice, array in enumerate(arrays):
        file = io.BytesIO()
        np.lib.format.write_array(file, array, version=(choice % 3 + 1, 0))
        yield bytes([1, choice]) + file.getvalue()

    skewed = np.random.default_rng(0).geometric(0.3, (20, 30)).astype("u1")
    for save in (np.savez, np.savez_compressed):
        file = io.BytesIO()
        save(file, a=skewed, b=np.float32(1))
        archive = re.sub(rb"(?s)(PK\x01\x02.{12}).{4}", rb"\1\0\0\0\0", file.getvalue())
        yield b"\0\0" + archive
        end = len(archive) - 22
        count, size, offset = struct.unpack_from("<HII", archive, end + 10)
        zip64 = struct.pack("<4sQHHIIQQQQ", b"PK\6\6", 44, 45, 45, 0, 0, count, count, size, offset)
        zip64 += struct.pack("<4sIQI", b"PK\6\7", 0, end, 1)
        yield b"\0\0" + archive[:end] + zip64 + archive[end:]

    for level, strategy in [(0, 0), (9, 0), (9, zlib.Z_FIXED), (9, zlib.Z_HUFFMAN_ONLY)]:
        stream = zlib.compressobj(level, wbits=-15, strategy=strategy)
        first = stream.compress(skewed.tobytes()) + stream.flush(zlib.Z_SYNC_FLUSH)
        yield b"\2\x1c" + first + stream.compress(bytes(range(200)) * 2) + stream.flush()
    yield b"\2\x1c" + bytes.fromhex("005802a7fd") + bytes(432)  # A stored block, cut short.


def tar_seeds() -> Iterator[bytes]:
    for tar_format in (tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        for names in (["./mod.so", "mod.json"], ["folder/" * 16 + "mod.params"]):
            file = io.BytesIO()
            with tarfile.open(fileobj=file, mode="w", format=tar_format) as tar:
                for name in names:
                    entry = tarfile.TarInfo(name)
                    entry.size = 2
                    entry.pax_headers = {"size": "2"}
                    tar.addfile(entry, io.BytesIO(b"{}"))
                end = tar.offset + tarfile.BLOCKSIZE
            yield file.getvalue()[:end]


def elf_seeds() -> Iterator[bytes]:
    yield call_counter().library
    source = Path(__file__).parents[1] / "tests" / "loadable.c"
    # Small files, so that most changes hit a table and not padding.
    link = ["cc", "-shared", "-fPIC", "-nostdlib", "-s", "-fno-asynchronous-unwind-tables"]
    link.append("-Wl,--hash-style=sysv,--build-id=none,-z,noseparate-code,-z,norelro")
    for flags in ([], ["-DMISSING_IMPORT"], ["-DCONSTRUCTOR"], ["-DTHREAD_LOCAL"]):
        with tempfile.TemporaryDirectory() as folder:
            library = Path(folder) / "seed.so"
            subprocess.run([*link, *flags, source, "-o", library], check=True)
            yield library.read_bytes()


def _sized(content: bytes) -> bytes:
    return struct.pack("<Q", len(content)) + content


def program_cache_seeds() -> Iterator[bytes]:
    fields = [b"device", b"driver", b"options", b"source", b"launches", b"binary"]
    yield b"TVMDPROG" + struct.pack("<II", 1, 0) + b"".join(map(_sized, fields))


def rpc_seeds() -> Iterator[bytes]:
    init, call, copy_from, copy_to, get_function, free_handle = 2, 3, 6, 7, 9, 10
    get_attribute, allocate, free, copy_among, allocate_tensor = 12, 13, 14, 16, 17
    # The packet buffer takes the first slot of stand_ins.cc, and the client's block the second.
    block = 0x200000000000 + (1 << 20)
    tensor = struct.pack("<QiiiBBHqqQ", block, 1, 0, 2, 2, 32, 1, 2, 3, 0)
    tensor_value, cpu = struct.pack("<i", 7) + tensor, struct.pack("<iii", 6, 1, 0)

    def handle(number: int) -> bytes:
        return struct.pack("<iQ", 4, number)

    def encode(value: Value) -> bytes:
        if isinstance(value, str):
            return struct.pack("<i", 8) + _sized(value.encode())
        return struct.pack("<iq", 1, value) if isinstance(value, int) else value

    def packet(code: int, *values: Value, head: bytes = b"") -> bytes:
        arguments = struct.pack("<i", len(values)) + b"".join(map(encode, values))
        return _sized(struct.pack("<i", code) + head + arguments)

    def invoke(function: int, *values: Value) -> bytes:
        return packet(call, *values, head=struct.pack("<Q", function))

    # The first packet is the longest, so that the buffer never moves.
    start = packet(init, head=_sized(b"0.8.0") + bytes(256)) + packet(allocate, cpu, 64)
    greeting = b"client:name:key -timeout=1.5"
    yield struct.pack("<iI", 0xFF271, len(greeting)) + greeting + start
    yield packet(get_attribute, cpu, 0) + packet(allocate_tensor, tensor_value)
    yield (
        start + packet(copy_to, head=tensor + _sized(bytes(24))) + packet(free, cpu, handle(block))
    )
    yield start + packet(copy_from, head=tensor + struct.pack("<Q", 24))
    yield start + packet(copy_among, tensor_value, tensor_value)
    fill = packet(get_function, "tvm.contrib.random.random_fill_for_measure")
    yield start + fill + invoke(1, tensor_value) + packet(free_handle, handle(1))
    module = start + packet(get_function, "tvm.rpc.server.load_module") + invoke(1, "mod.so")
    for name, settings in [
        ("tvm.rpc.server.ModuleGetFunction", [0]),
        ("runtime.RPCTimeEvaluator", [1, 0, 1, 1, 0, 100, 0, 1, 0, ""]),
    ]:
        found = packet(get_function, name) + invoke(3, handle(2), "main", *settings)
        yield module + found + packet(free_handle, handle(2)) + invoke(4, tensor_value, 1)
    run = packet(get_function, "tvmdeploy.run")
    for flags in (["--cpus=0-2,5", "--threads", "2"], ["--device=opencl", "--profile"]):
        yield run + invoke(1, 1000, "", "", "", "", "--model=m", *flags)


SEEDS = [json_seeds, params_seeds, npz_seeds, tar_seeds, elf_seeds, program_cache_seeds, rpc_seeds]
SEEDS += [generation_seeds]

if __name__ == "__main__":
    for seeds in SEEDS:
        folder = Path(sys.argv[1], seeds.__name__.removesuffix("_seeds"))
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(seeds()):
            (folder / str(number)).write_bytes(content)
