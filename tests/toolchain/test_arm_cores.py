import pytest

from tvmdeploy.backends.cpu.backend import CpuBackend
from tvmdeploy.compiler.build import machine_of
from tvmdeploy.compiler.choices import ConfigDecision
from tvmdeploy.compiler.records import target_key
from tvmdeploy.toolchain.arm_cores import core_to_plan_for
from tvmdeploy.toolchain.target import parse_target, target_for_device
from tvmdeploy.workloads.access import Access
from tvmdeploy.workloads.epilogue import Epilogue, Operand
from tvmdeploy.workloads.products import DenseGemm, Matrices


@pytest.mark.parametrize(
    ("midrs", "core"),
    [
        ([0x410FD460, 0x412FD470, 0x412FD480], "cortex-a710"),
        ([0x51DF805E, 0x51DF804E], "cortex-a76"),
        ([0x410FD034] * 8, "cortex-a53"),
        ([0x411FD050, 0x412FD0A1, 0x531F0030], "cortex-a75"),
        ([0x411FD050, 0x410FDFF0], ""),
        ([], ""),
    ],
)
def test_a_chip_is_planned_for_its_big_core_with_the_smallest_caches(midrs, core):
    assert core_to_plan_for(midrs) == core


def test_a_devices_core_is_recorded_and_leaves_its_tuning_records_valid():
    device = ("android", "aarch64", "bionic", frozenset({"neon"}))
    known, unknown = target_for_device(*device, "cortex-x2"), target_for_device(*device)
    assert parse_target(str(known)) == known
    assert target_key(known, "cpu") == str(unknown)
    named = parse_target("android-arm64 -mcpu=cortex-x2")
    sizes = [machine_of(target).l2_bytes >> 10 for target in (known, named, unknown)]
    assert sizes == [512, 512, 256]


def test_strassen_and_the_usual_cores_blocks_are_left_to_the_tuner():
    left = Matrices(Access(), Access.of([(1500, 768)]), Access.of([(768, 1)]))
    product = DenseGemm("float32", left, 768, Access())
    epilogue = Epilogue((), (), Operand("float32", 1500 * 768, Access.of([(1500 * 768, 1)])))
    usual, large = (
        ConfigDecision(product, epilogue, CpuBackend(machine_of(parse_target(text))))
        for text in ("android-arm64 -mcpu=generic", "android-arm64 -mcpu=neoverse-n1")
    )
    assert not usual.default.strassen
    assert any(config.strassen for config in usual.space)
    assert set(usual.space) < set(large.space)
