"""Each public keyword reaches the field of its name, and the command line means the same."""

import inspect
from dataclasses import replace

import pytest

import tvmdeploy
from tvmdeploy.api.options import keywords_of

REQUIRED = {
    "compile": ["net.onnx"],
    "run": ["net.onnx"],
    "verify": ["net.onnx", "net.tar"],
    "tune": ["net.onnx", "net.jsonl"],
}
# Keywords whose values are validated. Any other gets a text or number of its own.
VALID = {
    "device": "cl",
    "cpus": "big",
    "fill_mode": "ones",
    "output_keys": "position",
    "reference": "openvino",
    "tuner": "random",
    "weight_dtype": "float16",
    "opt_level": 2,
    "disabled_pass": ("fuse",),
    "pin_cpu": ("Relu",),
    "quantize": "int8",
    "input_shapes": {"x": (1, None)},
    "dims": {"n": 7},
    "at": {"n": 7},
    "memory_limit": 7,
}
# Flags that go in pairs, or whose text is parsed into another form. Each has tests of its own.
PARSED = (
    *("rpc_tracker", "rpc_key", "target", "target_host", "input_shapes", "input_values"),
    *("outputs", "pass_config", "dump_code", "dims", "at"),
)
TUNE_FIELDS = {"timeout": "timeout_s", "time_budget": "seconds"}


class ReachedError(BaseException):
    pass


@pytest.fixture
def options_of(monkeypatch):
    def stop(options, *others):
        raise ReachedError(options)

    def call(function, *arguments, **keywords):
        with pytest.raises(ReachedError) as reached:
            function(*arguments, **keywords)
        return reached.value.args[0]

    for verb in REQUIRED:
        monkeypatch.setattr(f"tvmdeploy.api.{verb}.{verb}_with", stop)
    return call


def another_value(parameter):
    if isinstance(parameter.default, bool):
        return not parameter.default
    is_number = parameter.annotation in (int, float, int | None, float | None)
    return VALID.get(parameter.name, 7 if is_number else f"some {parameter.name}")


@pytest.mark.parametrize("verb", REQUIRED)
def test_each_keyword_reaches_its_own_field(verb, options_of):
    function = getattr(tvmdeploy, verb)
    for name, parameter in list(inspect.signature(function).parameters.items()):
        if parameter.default is parameter.empty or name in ("rpc_tracker", "rpc_key"):
            continue
        if (verb, name) in (("tune", "progress"), ("tune", "on")):
            continue
        value = another_value(parameter)
        required = ["net.tar"] if (verb, name) == ("run", "key_file") else REQUIRED[verb]
        found = keywords_of(options_of(function, *required, **{name: value}))
        assert found[TUNE_FIELDS.get(name, name)] == value, name


@pytest.mark.parametrize("verb", REQUIRED)
def test_each_keyword_has_a_flag_that_means_the_same(verb, options_of, cli):
    words = ["net.onnx", "-o", "net.jsonl"] if verb == "tune" else REQUIRED[verb]
    for name, parameter in inspect.signature(getattr(tvmdeploy, verb)).parameters.items():
        if parameter.default is parameter.empty or name in ("progress", *PARSED):
            continue
        value, flag = another_value(parameter), name.removesuffix("_s").replace("_", "-")
        if isinstance(value, bool):
            given = f"--{flag}" if value else f"--no-{flag}"
        else:
            given = f"--{flag}={value[0] if isinstance(value, tuple) else value}"
        required = ["net.tar"] if (verb, name) == ("run", "key_file") else words
        found = keywords_of(options_of(cli, verb, *required, given))
        if (verb, name) != ("tune", "on"):
            assert found[TUNE_FIELDS.get(name, name)] == value, name


@pytest.mark.parametrize("keywords", [{"pre_compiled": "programs.bin"}, {"lock_timeout_s": -1}])
def test_bad_options_are_refused_before_the_tracker_is_contacted(keywords, options_of):
    with pytest.raises(tvmdeploy.UsageError, match=r"no program cache|lock_timeout is -1"):
        options_of(tvmdeploy.run, "net.tar", rpc_tracker="127.0.0.1", rpc_key="lab", **keywords)


@pytest.mark.parametrize("verb", REQUIRED)
def test_the_command_line_has_the_same_defaults(verb, options_of, cli):
    words = ["net.onnx", "-o", "net.jsonl"] if verb == "tune" else REQUIRED[verb]
    wanted = options_of(getattr(tvmdeploy, verb), *REQUIRED[verb])
    found = options_of(cli, verb, *words)
    differing = {"access": replace(found.access, progress=None)}
    if hasattr(found, "target"):  # the command line spells out the empty target
        assert found.target.target == {"kind": "llvm"}
        differing["target"] = replace(found.target, target=None)
    if verb == "compile":
        assert not found.debug.needs_passes and found.debug.dump_offloads is None
        differing["debug"] = wanted.debug
    assert replace(found, **differing) == wanted


@pytest.mark.parametrize("verb", REQUIRED)
def test_an_unknown_keyword_is_named(verb):
    with pytest.raises(TypeError, match="unexpected keyword argument 'colour'"):
        getattr(tvmdeploy, verb)(*REQUIRED[verb], colour="red")
