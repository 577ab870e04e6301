import platform

import pytest

from tvmdeploy import MissingDependencyError
from tvmdeploy.package import PackageTarget
from tvmdeploy.toolchain import runner


def test_the_probe_describes_this_machine():
    arch, features = runner.host_cpu_features()
    assert arch == platform.machine()
    assert {"x86_64": "sse3", "aarch64": "neon"}[arch] in features


def test_the_installed_runner_wins_over_an_old_one_on_the_path(tmp_path, monkeypatch):
    (tmp_path / "rtvm").touch(mode=0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert runner.host_runner.__wrapped__().parent != tmp_path


def test_a_missing_runner_names_the_remedy(tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_candidates", lambda: [tmp_path / "rtvm"])
    with pytest.raises(MissingDependencyError, match="Reinstall"):
        runner.host_runner.__wrapped__()


def test_a_runner_that_cannot_probe_is_named(tmp_path, monkeypatch):
    (tmp_path / "rtvm").write_text("#!/bin/sh\necho Usage: rtvm\n")
    (tmp_path / "rtvm").chmod(0o755)
    monkeypatch.setattr(runner, "host_runner", lambda: tmp_path / "rtvm")
    with pytest.raises(MissingDependencyError, match=f"{tmp_path}/rtvm is not a working"):
        runner.host_cpu_features.__wrapped__()


def test_a_runner_that_needs_a_cxx_library_stays_on_this_machine(tmp_path, monkeypatch):
    arch, _ = runner.host_cpu_features()
    (tmp_path / "rtvm").write_bytes(b"\0libstdc++.so.6\0")
    monkeypatch.setattr(runner, "host_runner", lambda: tmp_path / "rtvm")
    monkeypatch.setattr(runner, "build_runner", lambda build, _: build.name)
    target = PackageTarget("", f"{arch}-linux-gnu", arch, ())
    device = {"device_libc": "glibc", "device_libc_version": (9, 0), "device_arch": arch}
    assert runner.runner_for(target, **device) == f"{arch}-glibc"
    assert runner.runner_for(target, **device, is_host=True) == tmp_path / "rtvm"
