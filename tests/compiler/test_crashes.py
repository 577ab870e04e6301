"""What aborts inside TVM or LLVM must reach the caller as an error."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from tvm import tirx

import tvmdeploy
from tests.reference import Net
from tvmdeploy.backends.cpu import codegen
from tvmdeploy.backends.tir import functions
from tvmdeploy.backends.tir.builder import KernelBuilder
from tvmdeploy.compiler.lowering import lower
from tvmdeploy.isolation import CrashError, isolated, one_child

pytestmark = pytest.mark.usefixtures("real_llvm")


@pytest.mark.parametrize("dtype", ["uint8", "uint32", "uint64"])
def test_a_scalar_select_on_a_comparison_that_cannot_hold(dtype):
    net = Net()
    x, zero, top = net.feed(np.array([205], dtype)), np.zeros(1, dtype), np.iinfo(dtype).max
    tests = [
        net.op("Less", x, zero),
        net.op("GreaterOrEqual", x, zero),
        net.op("Greater", x, np.array([top], dtype)),
    ]
    picks = [net.op("Where", test, [1.0], [2.0]) for test in tests]
    results = net.run(net.op("Mod", x, np.array([101], dtype)), net.op("Sign", x), *picks)
    assert [result.item() for result in results] == [3, 1, 2, 1, 2]


def children():
    return Path(f"/proc/self/task/{threading.get_native_id()}/children").read_text().split()


def segfault(*_):
    ctypes.string_at(0)


def three_kernels(folder):
    net = Net()
    remainder = net.op("Mod", net.feed(np.uint8([7])), np.uint8([101]))
    return net.save(folder, net.op("Exp", net.input(9)), remainder, net.op("Tanh", net.input(5)))


@pytest.mark.parametrize("entry", ["compile", "Session", "tune"])
def test_an_abort_in_a_pass_names_the_kernel_and_its_node(entry, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(KernelBuilder, "opaque", lambda self, value: self.let(value))
    paths = [three_kernels(tmp_path), tmp_path / "out"][: 1 if entry == "Session" else 2]
    before = children()
    with pytest.raises(tvmdeploy.Error, match=r"elementwise_\w+ for 'Mod0' \(Aborted: Check fail"):
        getattr(tvmdeploy, entry)(*paths)
    assert children() == before
    assert capfd.readouterr().err == ""


def test_a_segfault_in_one_of_llvms_threads_is_traced_to_its_kernel(tmp_path, monkeypatch):
    compile_module = codegen.compile_module

    def faulty(module, target):
        return segfault() if "uint8" in module.script() else compile_module(module, target)

    monkeypatch.setattr(codegen, "compile_module", faulty)
    with pytest.raises(tvmdeploy.Error, match=r"for 'Mod0' \(Segmentation fault\)"):
        tvmdeploy.compile(three_kernels(tmp_path), tmp_path / "out")


def test_a_failed_check_in_tvm_names_the_node(tmp_path, monkeypatch):
    monkeypatch.setitem(functions._VECTOR_MATH, "tanh", lambda code, x: tirx.And(x, x))
    with pytest.raises(tvmdeploy.Error, match=r"cannot generate the kernel \w+ for 'Tanh2'"):
        tvmdeploy.compile(three_kernels(tmp_path), tmp_path / "out")


@pytest.mark.parametrize(
    ("victim", "message"),
    [
        ("tvm.relax.transform.FuseTIR", r"importer crashed on it \(Segmentation fault\).*'LRN0'"),
        ("tvm.s_tir.Schedule", r"the kernel for 'LRN0' \(Segmentation fault\)"),
    ],
)
def test_a_crash_on_an_imported_node_names_it(victim, message, monkeypatch):
    monkeypatch.setattr(victim, segfault)
    net = Net()
    with pytest.raises(tvmdeploy.Error, match=message):
        net.run(net.op("LRN", net.input(1, 5, 3, 3), size=3), target="opencl, llvm")


def test_a_bug_in_lowering_is_not_blamed_on_the_shapes(monkeypatch):
    monkeypatch.setattr(lower, "lower_softmax", lambda *_: int("x"))
    net = Net()
    with pytest.raises(ValueError, match="invalid literal") as caught:
        net.run(net.op("Softmax", net.input(4)))
    assert "'Softmax0'" in caught.value.__notes__[0]


def interrupt_and_stall(caller):
    for process in (os.getpid(), caller):  # as a terminal does
        os.kill(process, signal.SIGINT)
    time.sleep(100)


def test_ctrl_c_ends_the_child_and_a_crash_only_its_own_call():
    before = children()
    with one_child():
        with pytest.raises(KeyboardInterrupt):
            isolated(interrupt_and_stall, os.getpid())
        assert children() == before
        with pytest.raises(CrashError, match="Aborted"):
            isolated(os.abort)
        assert isolated(os.getpid) == isolated(os.getpid) != os.getpid()
    assert children() == before


_UNGUARDED_SCRIPT = """
import os, sys, threading, time
import tvmdeploy
from tvmdeploy.isolation import isolated, one_child

os.register_at_fork(before=lambda: print("A fork can hang the other thread."))
threading.Thread(target=time.sleep, args=[100], daemon=True).start()
with one_child(start_now=True):
    print(tvmdeploy.compile(sys.argv[1], sys.argv[2], verify=False).outputs[0].name, flush=True)
    isolated(exec, "import os, time; os.kill(os.getppid(), 9); time.sleep(100)")
"""


def test_a_script_with_threads_needs_no_guard_and_its_death_ends_the_child(tmp_path):
    net = Net()
    model = net.save(tmp_path, net.op("Relu", net.op("LRN", net.input(1, 5, 3, 3), size=3)))
    script = tmp_path / "script.py"
    script.write_text(_UNGUARDED_SCRIPT)
    command = [sys.executable, script, model, tmp_path / "out"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) as process:
        assert process.communicate(timeout=100)[0] == b"Relu1:0\n"
    assert process.returncode == -signal.SIGKILL
    deadline = time.monotonic() + 10
    while running_in_session(process.pid):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running_in_session(session):
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, own = path.read_text().rpartition(")")[2].split()[:4]
        except OSError:
            continue
        if int(own) == session and state != "Z":
            return True
    return False
