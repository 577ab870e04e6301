"""Finding a library and a device, the device's limits, and the fallback to the CPU."""

import json
import os

import pytest

from tests.runner.opencl.packages import SOURCE, add_on_device

USES_LOCAL_MEMORY = """
__kernel void add(__global float* a, int i, __global float* b, int j, __global float* y, int k) {
  __local float sums[8];
  sums[get_local_id(0)] = a[get_global_id(0)] + b[get_global_id(0)];
  barrier(CLK_LOCAL_MEM_FENCE);
  y[get_global_id(0) ^ 1] = sums[get_local_id(0) ^ 1];
}
"""


def probe(rtvm, *flags, **options):
    result = rtvm.call("--probe-opencl", *flags, **options)
    assert (result.returncode, result.stderr) == (0, "")
    return json.loads(result.stdout)


def test_the_probe_describes_pocl(rtvm):
    answer = probe(rtvm)
    assert (answer["schema"], answer["library"]) == (1, "libOpenCL.so.1")
    device = next(device for device in answer["devices"] if device["type"] == "cpu")
    assert device["has_int64"] is True
    assert "cl_khr_byte_addressable_store" in device["extensions"]
    assert len(device["max_work_item_sizes"]) == 3
    assert max(device["max_work_item_sizes"]) <= device["max_work_group_size"]
    assert 1024 < device["local_memory_bytes"] < device["max_allocation_bytes"]
    assert all(device[key] for key in ("name", "vendor", "driver_version", "compute_units"))


@pytest.mark.parametrize(
    ("wanted", "selected"), [(None, 1), ("0", 0), ("1", 1), ("REAL", 0), ("gpu", 1), ("740", 1)]
)
def test_a_device_is_chosen_by_position_or_name_and_else_is_a_gpu(rtvm, wanted, selected):
    flags = [f"--opencl-device={wanted}"] if wanted else []
    answer = probe(rtvm, *flags, shim={"ADD_GPU": 1, "NAME": 'The "real" one'})
    assert [device["name"] for device in answer["devices"]] == ['The "real" one', "Pretend GPU 740"]
    assert answer["selected"] == selected


@pytest.mark.parametrize("wanted", ["mali", "7", "-1"])
def test_an_unknown_device_lists_the_known(rtvm, wanted):
    shim = {"ADD_GPU": 1, "NAME": "Real"}
    result = rtvm.call("--probe-opencl", f"--opencl-device={wanted}", shim=shim)
    assert "0 for 'Real', 1 for 'Pretend GPU 740'" in rtvm.error_of(result, 3)


def test_the_search_lists_what_it_tried(rtvm):
    no_drivers = os.environ | {"OCL_ICD_VENDORS": str(rtvm.folder)}
    message = rtvm.error_of(rtvm.call("--probe-opencl", env=no_drivers), 3)
    assert "libOpenCL.so.1 (no platform, CL_PLATFORM_NOT_FOUND_KHR)" in message
    assert "libGLES_mali.so (not found)" in message
    assert "--opencl-library" in message


def test_the_search_goes_past_a_library_without_devices(rtvm):
    (rtvm.folder / "libOpenCL.so").write_text("not a library")
    (rtvm.folder / "libOpenCL-pixel.so").symlink_to(rtvm.shim_library)
    environment = {"LD_LIBRARY_PATH": str(rtvm.folder), "OCL_ICD_VENDORS": str(rtvm.folder)}
    message = rtvm.error_of(rtvm.call("--probe-opencl", env=os.environ | environment), 3)
    assert "file too short), libOpenCL-pixel.so (no platform" in message


TROUBLES = {
    "no library": ({}, ["--opencl-library=./absent.so"], None, "./absent.so (not found)"),
    "another library": ({}, ["--opencl-library=libm.so.6"], None, "lacks clGetPlatformIDs"),
    "no device": ({}, [], {"NO_DEVICE": 1}, "(no device)"),
    "no compiler": ({}, [], {"NO_COMPILER": 1}, "CL_COMPILER_NOT_AVAILABLE"),
    "kernel limit": ({}, [], {"KERNEL_LIMIT": 4}, "'add' needs work-groups of 8"),
    "axis limit": ({}, [], {"SHORT_AXES": 1}, "'add' needs work-groups of 8 along axis 0"),
    "buffer limit": ({}, [], {"LITTLE_MEMORY": 1}, "a buffer of 4000 bytes"),
    "local memory": (
        {"source": USES_LOCAL_MEMORY},
        [],
        {"LITTLE_LOCAL_MEMORY": 1},
        "'add' needs 32 bytes of local memory",
    ),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_without_working_opencl_the_cpu_plan_runs_or_else_nothing(rtvm, trouble):
    build, flags, shim, reason = TROUBLES[trouble]
    assert reason in rtvm.refuse(add_on_device(**build), None, *flags, shim=shim, code=3)

    report = rtvm.add(add_on_device(with_cpu_plan=True, **build), "--quiet", *flags, shim=shim)
    assert (report["device"], report["fallback"]["from"]) == ("cpu", "opencl")
    assert reason in report["fallback"]["reason"]
    assert report["stderr"].startswith("Warning: Running on the CPU")
    assert reason in report["stderr"]


def test_a_program_that_does_not_build_shows_its_log(rtvm):
    source = SOURCE.replace("EXTRA", "misspelt")
    result = rtvm.attempt(add_on_device(source=source))
    assert result.returncode == 3
    # PoCL prints a count of errors itself.
    message = result.stderr.splitlines()[-1]
    assert "CL_BUILD_PROGRAM_FAILURE" in message
    assert "undeclared identifier 'misspelt'" in message
    assert "misspelt" in rtvm.add(add_on_device(source=source, with_cpu_plan=True))["stderr"]


def test_a_work_group_beyond_the_device_names_the_kernel_and_the_remedy(rtvm):
    small = os.environ | {"POCL_MAX_WORK_GROUP_SIZE": "64"}
    message = rtvm.refuse(add_on_device(local=100), code=3, env=small)
    assert "'add' needs work-groups of 100" in message
    assert "allows 64. Compile the model with --on" in message


def test_a_failed_launch_names_the_kernel_and_the_status(rtvm):
    message = rtvm.refuse(add_on_device(), code=3, shim={"FAIL_LAUNCH": 1})
    assert "clEnqueueNDRangeKernel for 'add' failed with CL_OUT_OF_RESOURCES" in message


def test_kernel_limits_runs_nothing_and_refuses_nothing(rtvm):
    shim = {"KERNEL_LIMIT": 4, "SHORT_AXES": 1, "TRACE": "trace"}
    limits = rtvm.report(add_on_device(), "--kernel-limits", shim=shim)
    assert limits == {"schema": 1, "kernel_limits": {"add": 4}}
    by_name = ("--kernel-limits", "--device=cpu", "--variant=opencl")
    assert rtvm.report(add_on_device(), *by_name, shim=shim) == limits
    assert not (rtvm.folder / "trace").exists()
    assert "needs --device=cl and --json" in rtvm.refuse("model", None, "--kernel-limits", code=2)


def test_the_cpu_plan_can_be_chosen_only_if_there_is_one(rtvm):
    report = rtvm.add(add_on_device(with_cpu_plan=True), "--device=cpu")
    assert (report["device"], report["stderr"], "fallback" in report) == ("cpu", "", False)
    message = rtvm.refuse(add_on_device(), None, "--device=cpu")
    assert "no plan for cpu, only for 'opencl'" in message
    assert "--cpu-fallback" in message


def test_opencl_variants_are_tried_in_order_before_the_cpu(rtvm):
    files, plus = add_on_device(with_cpu_plan=True), add_on_device(options="-DEXTRA=1")
    files.add_variant(plus, variant="plus", opencl=plus.manifest["metadata"]["opencl"])
    first, _, last = files.manifest["metadata"]["plans"]
    first["requires"] = {"opencl_extensions": ["cl_absent"]}
    report = rtvm.add(files, extra=1)
    assert (report["variant"], report["stderr"], "fallback" in report) == ("plus", "", False)
    assert "'cl_absent'" in rtvm.refuse(files, None, "--variant=opencl", code=3)

    last["requires"] = {"runner_features": ["images"]}
    report = rtvm.add(files)
    assert (report["variant"], report["device"]) == ("cpu", "cpu")
    reason = report["fallback"]["reason"]
    assert "Variant 'opencl': The package needs the OpenCL extension 'cl_absent'" in reason
    assert "Variant 'plus': It needs a runner that supports 'images'" in reason


def test_one_failure_stands_for_all_the_cpu_levels_of_an_opencl_plan(rtvm):
    files = add_on_device(with_cpu_plan=True)
    alone = rtvm.add(files, shim={"NO_DEVICE": 1})["fallback"]["reason"]
    present = json.loads(rtvm.call("--probe").stdout)["cpu_features"]
    files.manifest["metadata"]["plans"][0]["requires"] = {"cpu_features": ["warp"]}
    files.add_variant(add_on_device(), variant="usual", requires={"cpu_features": present})
    files.add_variant(add_on_device(), variant="lowest")
    assert rtvm.add(files)["variant"] == "usual"
    assert rtvm.add(files, shim={"NO_DEVICE": 1})["fallback"]["reason"] == alone


def test_an_opencl_package_of_format_1_falls_back_too(rtvm):
    files = add_on_device(with_cpu_plan=True).in_format_1()
    assert rtvm.add(files)["variant"] == "opencl"
    assert rtvm.add(files, shim={"NO_DEVICE": 1})["variant"] == "cpu"
