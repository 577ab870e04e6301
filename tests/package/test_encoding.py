"""mod.json's encoder and decoder, on random manifests that use the reserved parts too."""

import contextlib
import copy
import json
import pickle
import random
from dataclasses import replace
from pathlib import Path

import pytest

from tests.package.random_manifests import random_manifest
from tests.package.samples import LIBRARY, MANIFEST, WEIGHTS
from tvmdeploy import InputError
from tvmdeploy.inspection.package import describe_package
from tvmdeploy.inspection.text import package_lines
from tvmdeploy.package import Package, write_package
from tvmdeploy.package.encoding import decode_manifest, encode_manifest
from tvmdeploy.package.manifest import RUNNER_FEATURES, OpenClProgram, Requirements
from tvmdeploy.package.plan import (
    Argument,
    BranchStep,
    ControlStep,
    LoopStep,
    Plan,
    Step,
    ViewStep,
    Weight,
)

PATH = Path("net.tar")
SEEDS = range(60)


def variants(manifest):
    return [variant for method in manifest.methods for variant in method.variants]


def plans(manifest):
    return [variant.plan for variant in variants(manifest)]


def document_of(manifest):
    return json.loads(json.dumps(encode_manifest(manifest)))


def with_variant(manifest, **changes):
    first, *others = manifest.methods
    changed = replace(first, variants=(replace(first.variants[0], **changes),))
    return replace(manifest, methods=(changed, *others))


def test_decoding_gives_back_what_was_encoded():
    kinds, features = set(), set()
    for seed in SEEDS:
        manifest = random_manifest(seed)
        document = document_of(manifest)
        decoded = decode_manifest(document, PATH)
        assert (decoded, plans(decoded)) == (manifest, plans(manifest)), seed
        assert document_of(decoded) == document, seed
        kinds |= {type(node) for plan in plans(manifest) for node in plan.nodes}
        features |= {name for v in variants(manifest) for name in v.requires.runner_features}
    groups = {Argument, Step, ControlStep}
    assert kinds == {kind for each in (*groups, Weight) for kind in each.__subclasses__()} - groups
    assert features == RUNNER_FEATURES


def test_a_reserved_part_is_not_written_without_its_runner_feature():
    for seed in SEEDS:
        manifest = random_manifest(seed)
        needed = variants(manifest)[0].requires.runner_features
        for feature in needed:
            fewer = Requirements(runner_features=tuple(set(needed) - {feature}))
            with pytest.raises(ValueError, match=f"uses the runner feature '{feature}'"):
                encode_manifest(with_variant(manifest, requires=fewer))


def places(value):
    """Every (container, key) inside a JSON value."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


def test_any_wrong_value_is_refused_as_bad_input_or_can_be_described(tmp_path):
    values = [None, True, -1, 0, 1, 999, 1 << 62, 1 << 70, 0.5, "", "x", "\ud800", "__loop"]
    values += [[], [1], [[]], ["+", 1], ["%", 1, 2], [1 << 62] * 3, {}, {"x": 1}]
    rng, refused = random.Random(0), 0
    for name, content in (("mod.so", LIBRARY), ("mod.params", b"")):
        (tmp_path / name).write_bytes(content)
    for seed in range(12):
        document = write_package(tmp_path / "net.tar", LIBRARY, random_manifest(seed), {}).graph
        del document["metadata"]["checksums"]["mod.json"]
        document["metadata"]["checksums"]["mod.params"]["bytes"] = 0
        for parent, key in rng.sample(list(places(document)), 40):
            before, parent[key] = parent[key], rng.choice(values)
            (tmp_path / "mod.json").write_text(json.dumps(document))
            parent[key], refused = before, refused + 1
            with contextlib.suppress(InputError):
                facts = describe_package(Package(tmp_path))
                "".join(package_lines(facts, facts.plans, names=True)).encode()
                refused -= 1
    assert 300 < refused < 12 * 40


def test_a_damaged_plan_is_refused_when_it_is_first_used():
    document = document_of(MANIFEST)
    document["nodes"][1]["inputs"] = [[1, 0, 0]]
    (variant,) = variants(decode_manifest(document, PATH))
    with pytest.raises(InputError, match=r"net\.tar is .*damaged.*'cpu' of 'main'.*before it"):
        _ = variant.plan


@pytest.mark.parametrize(
    "changes",
    [{"requires": {"runner_features": ["npu"]}}, {"requires": {"npu": 3}}, {"device": "npu"}],
)
def test_a_variant_of_a_later_release_is_listed_and_not_decoded(changes):
    document = document_of(MANIFEST) | {"nodes": "in a later encoding"}
    document["metadata"]["plans"][0] |= changes | {"opencl": {"spirv": "AwIjBw"}, "delegates": 1}
    (variant,) = variants(decode_manifest(document, PATH))
    with pytest.raises(InputError, match=r"needs \['npu'\].*Upgrade"):
        _ = variant.plan


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        (lambda m: m.update(methods=[]), "'methods' does not list"),
        (lambda m: m.update(placement={"nodes": [{}]}), "'operator' is missing"),
        (lambda m: m.update(plans=[]), "'main' has no plan"),
        (lambda m: m["plans"].append(m["plans"][0]), "'cpu' is empty or listed twice"),
        (lambda m: m["methods"].append({"name": "main"}), "'inputs' is missing"),
        (lambda m: m["inputs"][0].update(dims=["n", 3]), "'n' is not declared"),
        (
            lambda m: m["inputs"][0].update(dims=[["%", 1, 2], 3]),
            "no number, symbol or earlier formula",
        ),
        (lambda m: m["outputs"][0].update(length={"head": 1, "axis": 0}), "not a valid tensor"),
    ],
)
def test_an_inconsistent_manifest_is_refused(change, phrase):
    document = document_of(MANIFEST)
    change(document["metadata"])
    with pytest.raises(InputError, match=phrase):
        decode_manifest(document, PATH)


def test_a_body_stays_inside_the_one_around_it():
    view = ViewStep("view", (), ())
    Plan((BranchStep("if", (), (), 1, 2, 1), LoopStep("for", (), (), 1, 1), view, view), ())
    with pytest.raises(ValueError, match="the body of 'for'"):
        Plan((BranchStep("if", (), (), 1, 2, 1), LoopStep("for", (), (), 1, 2), view, view), ())
    with pytest.raises(ValueError, match="the body of 'if'"):
        Plan((BranchStep("if", (), (), 1, 1, 1), view), ())


def test_format_1_has_one_method_with_a_variant_for_each_device():
    (method,), (cpu,) = MANIFEST.methods, variants(MANIFEST)
    needs = Requirements(opencl_extensions=("cl_khr_fp16",))
    gpu = replace(cpu, name="opencl", device="opencl", requires=needs)
    program = OpenClProgram.of("", "", needs.opencl_extensions)
    manifest = replace(MANIFEST, methods=(replace(method, variants=(gpu, cpu)),), opencl=program)
    document = document_of(manifest)
    document["metadata"] |= {"format_version": 1, "methods": "a user's", "state": "a user's"}
    for entry in document["metadata"]["plans"]:
        del entry["method"], entry["variant"], entry["requires"]
    untouched = copy.deepcopy(document)
    lifted = decode_manifest(document, PATH)
    assert (lifted, plans(lifted)) == (manifest, plans(manifest))
    assert document == untouched


def test_a_package_can_be_sent_to_another_process(tmp_path):
    package = write_package(tmp_path / "net.tar", LIBRARY, MANIFEST, WEIGHTS)
    assert plans(pickle.loads(pickle.dumps(package)).manifest) == plans(MANIFEST)
