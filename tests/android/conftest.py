import shutil
import zipfile

import onnx.parser
import onnxruntime
import pytest

import tvmdeploy
from tests import tiny_models
from tests.android.support import ANDROID, JAVA, Jvm, call, jdk_tool
from tests.runner.generating_packages import language_model
from tests.runner.packages import three_methods
from tvmdeploy.package.sealing import read_key, seal_file
from tvmdeploy.toolchain.aar import compile_classes, find_jdk
from tvmdeploy.toolchain.library import host_library

_DECAY = """<ir_version: 8, opset_import: ["": 17]>
decay (float[2] x, float[2] h) => (float[2] y, float[2] next_h) <float half = {0.5}> {
    kept = Mul(h, half)
    next_h = Add(kept, x)
    y = Mul(next_h, next_h)
}"""
_TYPES = """<ir_version: 8, opset_import: ["": 17]>
types (float[2] floats, double[2] doubles, float16[2] halves, uint8[2] bytes, int64[2] longs,
       bool[2] flags, int32 pick)
    => (double[2] doubles_out, float16[2] halves_out, uint8[2] bytes_out, int64[2] longs_out,
        bool[2] flags_out, float picked, int64[1, n] found) <int64[2] backwards = {1, 0}> {
    doubles_out = Gather(doubles, backwards)
    halves_out = Gather(halves, backwards)
    bytes_out = Gather(bytes, backwards)
    longs_out = Gather(longs, backwards)
    flags_out = Gather(flags, backwards)
    picked = Gather(floats, pick)
    found = NonZero(floats)
}"""


@pytest.fixture(scope="session")
def files(tmp_path_factory, classifier, classifier_model):
    """The classifier in several forms, with raw inputs and ONNX Runtime's raw outputs."""
    folder = tmp_path_factory.mktemp("files")
    for name in ("net.tar", "café 😀.tar"):
        shutil.copy(classifier.path, folder / name)
    tiny_models.unpack(classifier.path, folder / "folder")
    (folder / "model.key").write_text(bytes(range(200, 232)).hex() + "\n")
    seal_file(classifier.path, folder / "net.sealed", read_key(folder / "model.key"))
    inputs = tiny_models.classifier_inputs()
    outputs = onnxruntime.InferenceSession(classifier_model).run(None, inputs)
    for name, arrays in (("inputs", inputs.values()), ("outputs", outputs)):
        (folder / name).write_bytes(b"".join(array.tobytes() for array in arrays))
    return folder


@pytest.fixture(scope="session")
def more_packages(files):
    three_methods().write_tar(files / "methods.tar")
    language_model().write_tar(files / "language.tar")
    for source in ("audio", "tokens"):
        language_model(source=source, start_tokens=[3]).write_tar(files / f"{source}.tar")
    tiny_models.compile_open_model(files)
    for name, text, options in (
        ("types", _TYPES, {}),
        ("decay", _DECAY, {}),
        ("opencl", _DECAY, {"target": "opencl", "cpu_fallback": True}),
        ("opencl-only", _DECAY, {"target": "opencl"}),
    ):
        onnx.save(onnx.parser.parse_model(text), files / f"{name}.onnx")
        tvmdeploy.compile(files / f"{name}.onnx", files / f"{name}.tar", verify=False, **options)


@pytest.fixture(autouse=True)
def private_driver_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.getbasetemp() / "pocl"))


@pytest.fixture(scope="session")
def assets(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("assets")
    shutil.copy(files / "net.tar", folder)
    shutil.copy(files / "net.sealed", folder)
    shutil.copy(files / "net.tar", folder / "net.compressed")
    (folder / "empty.tar").touch()
    return folder


@pytest.fixture(scope="session")
def aar(tmp_path_factory):
    return tvmdeploy.write_aar(tmp_path_factory.mktemp("aar") / "tvmdeploy.aar")


@pytest.fixture(scope="session")
def jni_library(tmp_path_factory):
    """The JNI layer over the installed library, which takes seconds where zig takes a minute."""
    library, runner = tmp_path_factory.mktemp("jni") / "libtvm_runner_jni.so", host_library()
    flags = ["-std=c++17", "-shared", "-fPIC", "-Wall", "-Wextra", "-Werror", "-o", library]
    flags += [f"-I{folder}" for folder in (ANDROID.parent / "include", *find_jdk().jni_headers)]
    call("c++", *flags, *ANDROID.glob("jni/*.cc"), runner, f"-Wl,-rpath,{runner.parent}")
    return library


@pytest.fixture(scope="session")
def jvm(tmp_path_factory, files, assets, jni_library):
    """The Java API with the checks in java/, and a plain zip for an APK."""
    folder = tmp_path_factory.mktemp("jvm")
    jar, checks, apk = folder / "classes.jar", folder / "checks", folder / "app.zip"
    jar.write_bytes(compile_classes(find_jdk()))
    options = ["-d", checks, "-cp", jar, "-sourcepath", ANDROID / "stubs"]
    call(jdk_tool("javac"), *options, *JAVA.rglob("*.java"))
    with zipfile.ZipFile(apk, "w") as archive:
        for asset in sorted(assets.iterdir()):
            method = zipfile.ZIP_DEFLATED if asset.suffix == ".compressed" else zipfile.ZIP_STORED
            archive.write(asset, f"assets/{asset.name}", method)
    return Jvm((checks, jar), jni_library.parent, files, apk)
