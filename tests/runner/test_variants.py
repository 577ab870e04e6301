"""Methods, the choice between their variants, and the two versions of mod.json."""

import json

import numpy as np
import pytest

from tests.runner.packages import BIAS, add_bias, bias_adder, three_methods
from tests.runner.test_bad_packages import edited

ONES = np.ones_like(BIAS)


def run(rtvm, files, *flags, name="x"):
    """The method and variant that ran, and how many times they added BIAS."""
    y = rtvm.run(files, {name: ONES}, "--json=report.json", *flags)["y"]
    times = int(y[0, 1] - 1)
    np.testing.assert_array_equal(y, ONES + times * BIAS)
    report = json.loads((rtvm.folder / "report.json").read_text())
    assert "fallback" not in report
    return report["method"], report["variant"], times


def variants(*requirements):
    """Variant `vN` adds BIAS N times."""
    files = add_bias()
    files.manifest["metadata"]["plans"][0] |= {"variant": "v1", "requires": requirements[0]}
    for times, requires in enumerate(requirements[1:], 2):
        files.add_variant(bias_adder(times).build(), variant=f"v{times}", requires=requires)
    return files


@pytest.fixture
def features(rtvm):
    """The CPU's features, and one that it lacks. No processor has both of the x86 ones."""
    present = json.loads(rtvm.call("--probe").stdout)["cpu_features"]
    return present, "xop" if "xop" not in present else "avx512f"


def test_a_method_and_a_variant_are_chosen_by_name(rtvm):
    files = three_methods()
    assert run(rtvm, files) == ("main", "cpu", 1)
    assert run(rtvm, files, "--method=twice", name="z") == ("twice", "cpu", 2)
    assert run(rtvm, files, "--variant=spare", "--device=cl") == ("main", "spare", 3)
    assert rtvm.call("--model=model", "--variant=spare").returncode == 0


def test_an_unknown_name_is_answered_with_the_known_ones(rtvm):
    message = rtvm.refuse(three_methods(), None, "--method=thrice")
    assert "no method 'thrice'. It has 'main', 'twice', 'where'." in message
    message = rtvm.refuse(three_methods(), None, "--method=twice", "--variant=spare")
    assert "The method 'twice' of" in message
    assert "no variant 'spare'. It has 'cpu'." in message


def test_the_first_variant_that_suits_the_cpu_runs(rtvm, features):
    present, absent = features
    files = variants(*({"cpu_features": names} for names in ([absent], ["warp"], present, [])))
    assert run(rtvm, files) == ("main", "v3", 3)
    assert run(rtvm, files, "--variant=v4") == ("main", "v4", 4)
    assert "needs CPU features that this device lacks" in rtvm.refuse(files, None, "--variant=v1")


@pytest.mark.parametrize(
    "requires",
    [{"runner_features": ["images"]}, {"cpu_features": ["warp"]}, {"npu": {"version": 3}}],
)
def test_a_variant_for_a_later_runner_is_skipped_undecoded(rtvm, requires):
    files = variants(requires, {})
    files.manifest["nodes"] = files.manifest["attrs"] = "in a later encoding"
    assert run(rtvm, files) == ("main", "v2", 2)


def test_a_method_for_a_later_runner_leaves_the_others_usable(rtvm):
    files = edited(three_methods(), "metadata/methods/1/inputs/0/dtype", "int4")
    edited(files, "metadata/plans/1/requires", {"runner_features": ["delegates"]})
    edited(files, "metadata/plans/2/device", "npu")
    assert run(rtvm, files) == ("main", "cpu", 1)
    assert "supports 'delegates'. Upgrade" in rtvm.refuse(files, None, "--method=twice")
    assert "supports 'npu'. Upgrade" in rtvm.refuse(files, None, "--variant=spare")


def test_each_variant_that_does_not_fit_has_its_reason(rtvm):
    message = rtvm.refuse(variants({"runner_features": ["images"]}, {"cpu_features": ["warp"]}))
    assert "Variant 'v1': It needs a runner that supports 'images'. Upgrade tvmdeploy." in message
    assert "Variant 'v2': It needs CPU features that this device lacks: 'warp'" in message


def test_a_damaged_variant_is_not_hidden_by_the_next(rtvm):
    assert "fewer heads than outputs" in rtvm.refuse(edited(variants({}, {}), "heads", []))


def test_format_1_has_one_method_and_a_variant_named_for_its_device(rtvm):
    files = add_bias().in_format_1()
    assert run(rtvm, files) == ("main", "cpu", 1)
    assert run(rtvm, files, "--method=main", "--variant=cpu") == ("main", "cpu", 1)


@pytest.mark.parametrize(
    ("path", "value", "expected"),
    [
        ("metadata/methods", [], "a plan is for the unlisted method 'main'"),
        ("metadata/methods", {}, "expected a list"),
        ("metadata/methods/1/name", "main", "method name 'main' is empty or listed twice"),
        ("metadata/methods/1/name", "", "method name '' is empty"),
        ("metadata/methods/1", {"name": "twice"}, "no key 'inputs'"),
        ("metadata/methods/1/inputs/0/shape", [3], "'z' is float32 [3] in the metadata"),
        ("metadata/plans", [{}] * 1025, "over 1024 plans"),
        ("metadata/plans/1/method", "other", "the method 'twice' has no variant"),
        ("metadata/plans/2/method", "other", "a plan is for the unlisted method 'other'"),
        ("metadata/plans/2/variant", "cpu", "variant name 'cpu' is empty or listed twice"),
        ("metadata/plans/2/requires", ["avx2"], "expected an object"),
        ("metadata/plans/2/requires", {"cpu_features": "avx2"}, "expected a list"),
        ("metadata/plans/1/graph/nodes/2/attrs/func_name", "__loop", "feature symbols"),
    ],
)
def test_inconsistent_methods_and_variants(rtvm, path, value, expected):
    message = rtvm.refuse(edited(three_methods(), path, value), None, "--method=twice")
    assert "has a damaged mod.json" in message
    assert expected in message


def test_a_kernel_takes_the_sources_of_the_one_that_it_is_like(rtvm):
    files = add_bias().add_variant(add_bias(), variant="other")
    first, other = (plan["kernels"][0] for plan in files.manifest["metadata"]["plans"])
    first["sources"], other["sources"], other["like"] = ["a", "b"], [], [0, 0]
    (kernel,) = rtvm.report(files, "--variant=other", "--profile")["kernels"]
    assert kernel["sources"] == ["a", "b"]
    other["like"] = [0, 1]
    assert "damaged mod.json" in rtvm.refuse(files, None, "--variant=other")
