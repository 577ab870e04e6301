"""The records file, as `compile` and `tune` read it."""

import json
import re

import pytest

import tvmdeploy
from tests.reference import Net
from tests.tuning.support import read_lines
from tvmdeploy.compiler.records import read_records

AUTOTVM = '{"input": ["llvm", "conv2d_NCHWc.x86", [], {}], "config": {}, "result": [[0.1], 0]}\n'
AUTO_SCHEDULER = '{"i": [["[]", "llvm"], [[], []]], "r": [[0.1], 0, 1, 1], "v": "v0.6"}\n'

# As version 1 was released. Files like this have to keep working.
RELEASED = {
    "tvmdeploy_record": 1,
    "kind": "choice",
    "target": "llvm -mtriple=aarch64-linux-gnu -mcpu=cortex-a76 -mattr=+neon",
    "device": {"name": "Board", "cores": 4, "threads": 4},
    "workload": {
        "template": "gemm",
        "template_version": 1,
        "runs_on": "cpu",
        "shape": {
            "dtype": "float32",
            "left": {"batch": [], "rows": [[6, 8]], "columns": [[8, 1]]},
            "columns": 16,
            "which": [],
        },
        "epilogue": {
            "instructions": [{"function": "result", "dtype": "float32"}],
            "operands": [],
            "output": {"dtype": "float32", "count": 96, "access": [[96, 1]]},
        },
    },
    "config": {
        "rows": 2,
        "vectors": 1,
        "lanes": 4,
        "block_tiles": 1,
        "prefetch": 1,
        "column_parts": 2,
    },
    "time": 1.0,
}


def write(path, *documents):
    path.write_text("".join(json.dumps(document) + "\n" for document in documents))


@pytest.fixture
def compile_product(tmp_path, records):
    """Compiles the kernel of `RELEASED` with these records; gives what was found, and the code."""

    def compile_with(*documents, target=RELEASED["target"]):
        net = Net()
        model = net.save(tmp_path, net.op("MatMul", net.input(6, 8), net.random(8, 16)))
        write(records, *documents)
        options = {"target": target, "tuning_records": records}
        package = tvmdeploy.compile(model, tmp_path / "net.tar", **options)
        return package.graph["metadata"]["tuning"], package.sha256("mod.so")

    return compile_with


def test_a_released_record_is_found_and_changes_the_code(compile_product):
    found, code = compile_product(RELEASED)
    assert found == {"kernels": 1, "found": 1, "devices": ["Board (4 of 4 cores)"]}
    assert code != compile_product()[1]


def test_the_latest_choice_wins_in_whichever_order_files_are_joined(compile_product):
    later = RELEASED | {"time": 2.0, "config": RELEASED["config"] | {"rows": 3}}
    alone = compile_product(later)
    assert compile_product(later, RELEASED) == alone == compile_product(RELEASED, later)
    assert alone != compile_product(RELEASED)


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"target": "llvm -mtriple=x86_64-linux-gnu"}, "another target (llvm -mtriple=x86_64"),
        ({"kind": "trial", "ms": 1}, "unfinished"),
        ({"workload": RELEASED["workload"] | {"template_version": 0}}, "none of this model's"),
        ({"config": RELEASED["config"] | {"rows": 0}}, "none of this model's"),
    ],
)
def test_records_that_do_not_fit_are_explained(compile_product, caplog, change, phrase):
    assert compile_product(RELEASED | change)[0]["found"] == 0
    assert phrase in caplog.text


def test_the_named_device_s_records_beat_later_ones(model, records, finished_records, tmp_path):
    records.write_bytes(finished_records)
    own = read_lines(records, "choice")
    other = {"device": RELEASED["device"], "time": own[-1]["time"] + 1}
    write(records, *own, *(line | other for line in own))

    def device(**options):
        package = tvmdeploy.compile(model, tmp_path / "n.tar", tuning_records=records, **options)
        return package.graph["metadata"]["tuning"]["devices"][0]

    assert device().startswith("Board")
    assert device(on="local").startswith(own[0]["device"]["name"])


def test_another_model_reuses_a_kernel_s_record(records, finished_records):
    records.write_bytes(finished_records)
    net = Net(seed=5)
    x = net.op("Transpose", net.input(1, 6, 6, 8), perm=[0, 3, 1, 2])
    x = net.op("Relu", net.op("Conv", x, net.random(32, 8, 1, 1), net.random(32)))
    net.check(net.op("Conv", x, net.random(4, 32, 1, 1)), tuning_records=records)
    found = net.manifest["metadata"]["tuning"]
    assert (found["found"], found["kernels"]) == (1, 2)


@pytest.mark.parametrize("kept", [3, 40])
def test_a_torn_line_is_skipped_wherever_joining_puts_it(records, kept, caplog):
    line = json.dumps(RELEASED) + "\n"
    records.write_text(line + line[:kept])
    assert len(read_records(records)) == 1
    assert "line 2" in caplog.text
    records.write_text(line + line[:kept] + line)
    assert len(read_records(records)) == 2


def test_tuning_appends_after_a_torn_last_line(tune, records, finished_records):
    first, second = finished_records.splitlines(keepends=True)[:2]
    records.write_bytes(first + second[:100])
    assert tune(trials=3).resumed_trials == 1
    assert sum(record.kind == "trial" for record in read_records(records)) == 3


@pytest.mark.parametrize("verb", [("compile", "--tuning-records"), ("tune", "-o")])
@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (AUTOTVM, "AutoTVM"),
        (AUTO_SCHEDULER, "auto-scheduler"),
        ("\x08\x0a\xff", "not a tuning record"),
        (json.dumps(RELEASED | {"tvmdeploy_record": 2}), "Upgrade"),
        (json.dumps(RELEASED | {"device": 3}), "damaged"),
        (json.dumps(RELEASED | {"ms": -1}), "damaged"),
    ],
)
def test_other_files_are_refused_and_left_alone(cli, model, records, verb, content, phrase):
    records.write_text(content)
    cli(verb[0], model, verb[1], records).assert_refused(4, records, phrase)
    assert records.read_text() == content


def test_a_missing_file_is_an_error(cli, model, records):
    cli("compile", model, "--tuning-records", records).assert_refused(4, records, "do not exist")


def test_later_records_of_another_model_and_device_hide_nothing(finished_records, model, records):
    own = [json.loads(line) for line in finished_records.splitlines()]
    other = own[-1] | {"device": RELEASED["device"], "time": own[-1]["time"] + 1}
    other["workload"] = other["workload"] | {"shape": {"columns": 12345}}
    records.write_bytes(finished_records + json.dumps(other).encode() + b"\n")
    package = tvmdeploy.compile(model, records.with_suffix(".tar"), tuning_records=records)
    assert package.graph["metadata"]["tuning"]["found"] == 2


@pytest.mark.parametrize(
    "tuned_for",
    [
        "llvm -mtriple=aarch64-linux-gnu -mcpu=generic -mattr=+neon",
        "llvm -mtriple=aarch64-linux-gnu -mcpu=generic -mattr=+neon,+dotprod,+fullfp16,+rdm",
        RELEASED["target"],
    ],
)
def test_a_preset_takes_the_records_of_any_cpu_that_it_runs_on(compile_product, tuned_for):
    found, code = compile_product(RELEASED | {"target": tuned_for}, target="linux-arm64")
    assert found["found"] == found["kernels"] == 1
    assert code != compile_product(target="linux-arm64")[1]


def test_each_level_of_a_preset_is_tuned_by_itself(model, records, tune, tmp_path):
    with pytest.raises(tvmdeploy.UsageError, match="Choose among cpu-avx512, cpu-avx2, cpu"):
        tune(target="linux-x86-64", variant="cpu-i8mm")
    baseline = tune(target="linux-x86-64", variant="cpu", tasks="0", trials=1)
    assert baseline.target == "llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64"
    best = tune(target="linux-x86-64", tasks="0", trials=1)
    assert re.search("-mcpu=x86-64-v[34]", best.target)
    options = {"target": "linux-x86-64", "tuning_records": records, "verify": False}
    tuning = tvmdeploy.compile(model, tmp_path / "n.tar", **options).manifest.tuning
    kernels = [r for r in read_lines(records, "choice") if "epilogue" in r["workload"]]
    assert tuning["found"] == len(kernels) >= 2
