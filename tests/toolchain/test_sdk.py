"""The SDK, used as an application would. scripts/check_cpp.sh runs the examples' test too."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from elftools.elf.elffile import ELFFile

import tvmdeploy
from tests.android.support import call
from tests.runner.generating_packages import CONTEXT, greedy_after, language_model
from tests.runner.packages import Graph
from tests.toolchain.elf import read_elf
from tvmdeploy.toolchain.builds import NDK_VARIABLE
from tvmdeploy.toolchain.commands import zig_path
from tvmdeploy.toolchain.library import host_library
from tvmdeploy.toolchain.objects import ffi_headers
from tvmdeploy.toolchain.sdk import write_sdk
from tvmdeploy.toolchain.sources import runner_sources
from tvmdeploy.toolchain.target import parse_target

EXAMPLES = Path(__file__).parents[2] / "examples" / "embed"
INCLUDE = runner_sources() / "include"
DECAY = """<ir_version: 8, opset_import: ["": 17]>
decay (float[2] x, float[2] h) => (float[2] y, float[2] next_h) <float half = {0.5}> {
    kept = Mul(h, half)
    next_h = Add(kept, x)
    y = Mul(next_h, next_h)
}"""
RUN_ONCE_OUTPUT = "y: 2.25 2.25\nnext_h: 1.5 1.5\n"


def compile_decay(folder, **options):
    onnx.save(onnx.parser.parse_model(DECAY), folder / "decay.onnx")
    tvmdeploy.compile(folder / "decay.onnx", folder / "decay.tar", **options)
    return folder / "decay.tar"


def assert_exports_only_the_api(library):
    with library.open("rb") as file:
        symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
        exports = {
            symbol.name
            for symbol in symbols
            if symbol["st_shndx"] != "SHN_UNDEF" and symbol["st_info"]["bind"] != "STB_LOCAL"
        }
    lines = (INCLUDE / "tvm_runner.h").read_text().splitlines()
    assert exports == {x.split("(")[0].split()[-1] for x in lines if x.startswith("TVMR_API ")}


def test_the_installed_library_exports_only_the_api():
    assert_exports_only_the_api(host_library())


def test_a_program_without_libm_can_load_the_library_locally(tmp_path):
    graph, vector = Graph(), ("float32", [1])
    results = graph.call("tanh_and_erf", [graph.input("x", *vector)], [vector, vector])
    for name, result in zip(("tanh", "erf"), results, strict=True):
        graph.output(name, result)
    package = graph.build().write_tar(tmp_path / "math.tar")
    source = Path(__file__).with_name("load_locally.c")
    call("cc", f"-I{INCLUDE}", source, "-ldl", "-o", tmp_path / "app")
    printed = call(tmp_path / "app", host_library(), package)
    assert float(printed) == pytest.approx(np.tanh(0.5), abs=1e-5)


def test_state_and_the_program_cache_work_on_opencl(tmp_path):
    package, library = compile_decay(tmp_path, target="opencl"), host_library()
    source, app = Path(__file__).with_name("opencl_state.c"), tmp_path / "app"
    call("cc", f"-I{INCLUDE}", source, library, f"-Wl,-rpath,{library.parent}", "-o", app)
    assert call(app, package, tmp_path / "programs") == "16 64\n36 144\n49 196\n16 64\n"
    assert (tmp_path / "programs").stat().st_size > 0


@pytest.mark.parametrize(
    ("target", "cause"),
    [("android-armv7", NDK_VARIABLE), ("llvm -mtriple=armv7-linux-gnueabi", "soft-float")],
)
def test_a_target_without_a_library_still_gets_its_runner(tmp_path, caplog, target, cause):
    (tmp_path / "sdk/lib").mkdir(parents=True)
    for name in ("libtvm_runner.so", "mine.so"):
        (tmp_path / "sdk/lib" / name).write_text("for another target")
    write_sdk(parse_target(target), tmp_path / "sdk")
    assert cause in caplog.text
    assert {path.name for path in (tmp_path / "sdk/lib").iterdir()} == {"mine.so"}
    package = compile_decay(tmp_path, target=target)
    call("qemu-arm", tmp_path / "sdk/bin/rtvm", f"--model={package}", "--device=cpu")


def test_the_manual_s_cmake_lines_work_under_a_toolchain_that_confines_searches(tmp_path):
    manual = (EXAMPLES.parents[1] / "docs/embedding.md").read_text()
    (line,) = re.findall(r"^find_package.*", manual, re.MULTILINE)
    (tmp_path / "CMakeLists.txt").write_text(
        f"cmake_minimum_required(VERSION 3.19)\nproject(app NONE)\n{line}\n"
    )
    # What android.toolchain.cmake sets.
    (tmp_path / "ndk.cmake").write_text(
        f'list(APPEND CMAKE_FIND_ROOT_PATH "{tmp_path}/ndk")\n'
        "set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)\n"
    )
    (folder := tmp_path / "sdk/lib/cmake/tvm_runner").mkdir(parents=True)
    shutil.copy(runner_sources() / "cmake/tvm_runner-config.cmake", folder)
    flags = [f"-DCMAKE_TOOLCHAIN_FILE={tmp_path}/ndk.cmake", f"-DCMAKE_PREFIX_PATH={tmp_path}/sdk"]
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build", *flags)


def test_a_project_that_adds_the_sources_can_name_zig_and_its_own_targets(tmp_path, monkeypatch):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.19)\nproject(app CXX)\nadd_custom_target(cipher)\n"
        f'set(TVM_FFI_INCLUDE_DIR "{ffi_headers()}")\n'
        f'add_subdirectory("{runner_sources()}" runner EXCLUDE_FROM_ALL)\n'
    )
    (zig := tmp_path / "my zig").symlink_to(zig_path())
    monkeypatch.setenv("TVMDEPLOY_ZIG", str(zig))
    call("cmake", "-S", tmp_path, "-B", tmp_path / "build")
    assert f"TVMDEPLOY_ZIG:FILEPATH={zig}\n" in (tmp_path / "build/CMakeCache.txt").read_text()


def test_an_unwritable_folder_is_refused():
    with pytest.raises(tvmdeploy.InputError, match="writable folder"):
        write_sdk(parse_target("linux-arm64"), Path(os.devnull))


@pytest.mark.slow
def test_the_examples_build_against_the_host_sdk(tmp_path):
    write_sdk(parse_target(None), tmp_path / "first")
    sdk = (tmp_path / "first").rename(tmp_path / "moved sdk")
    assert_exports_only_the_api(sdk / "lib/libtvm_runner.so")
    app = tmp_path / "app"
    strict = [f"-DCMAKE_{name}_FLAGS=-Wall -Wextra -Wpedantic -Werror" for name in ("C", "CXX")]
    call("cmake", "-S", EXAMPLES, "-B", app, f"-DCMAKE_PREFIX_PATH={sdk}", *strict)
    call("cmake", "--build", app)
    package = compile_decay(tmp_path)
    assert call(app / "run_once", package) == RUN_ONCE_OUTPUT
    call(sdk / "bin/rtvm", f"--model={package}", "--device=cpu")
    printed = call(app / "stream", package, "x", "y", "next_h", "h", input="2 4\n1 1\n0 -1\n")
    assert printed.split() == ["4", "16", "4", "9", "1", "0.25"]
    # Both C++ runtimes throw here: the library's own, then the application's.
    assert "It has 'x', 'h'" in call(app / "stream", package, "z", "y", "next_h", "h", status=4)
    assert "absent.tar" in call(app / "run_once", "absent.tar", status=4)
    printed = call(app / "generate", language_model().write_tar(tmp_path / "chat.tar"), input="1 2")
    assert printed.split() == [str(token) for token in greedy_after([1, 2], CONTEXT - 2)]


@pytest.mark.slow
def test_the_minimal_aarch64_library_is_small_and_works(tmp_path):
    write_sdk(parse_target("linux-arm64"), tmp_path, minimal=True)
    library = tmp_path / "lib/libtvm_runner.so"
    assert library.stat().st_size < 300_000
    elf = read_elf(library.read_bytes())
    assert elf.is_stripped and max(elf.glibc_versions) <= (2, 17)
    assert_exports_only_the_api(library)

    package = compile_decay(tmp_path, target="opencl, linux-arm64", cpu_fallback=True)
    compiler = ["aarch64-linux-gnu-gcc", f"-I{tmp_path / 'include'}", "-o", tmp_path / "app"]
    app = ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu", tmp_path / "app", package]
    static = [library.with_suffix(".a"), "-pthread", "-ldl", "-lm"]
    for libraries in ([library, f"-Wl,-rpath,{library.parent}"], static):
        call(*compiler, EXAMPLES / "run_once.c", *libraries)
        assert call(*app) == RUN_ONCE_OUTPUT
    call(*compiler, Path(__file__).with_name("left_out.c"), *static)
    parts = ("sealed", "OpenCL", "npz", "state and generation")
    for line, part in zip(call(*app).splitlines(), parts, strict=True):
        assert f"minimal libtvm_runner, which leaves out {part}" in line
