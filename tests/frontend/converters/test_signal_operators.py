"""Transforms and waves, against numpy in double precision."""

import numpy as np
import onnx
import pytest

from tests.reference import Net, assert_close, runnable_targets


def as_parts(z):
    return np.stack([z.real, z.imag], -1).astype(np.float32)


# Direct; factored; a prime by Bluestein's method; factored more than once.
@pytest.mark.parametrize(
    "length", [15, 400, *(pytest.param(n, marks=pytest.mark.slow) for n in (1031, 2**17))]
)
def test_dft(length):
    net, axis, size = Net(), np.int64(1), np.int64(length)
    real, pairs = net.random(2, length - 3, 2, 1), net.random(1, length + 2, 2)
    z = pairs.astype(np.float64) @ [1, 1j]
    x, y = net.feed(real), net.feed(pairs)
    wanted = {
        net.op("DFT", x, size, axis, onesided=1): as_parts(np.fft.rfft(real[..., 0], length, 1)),
        net.op("DFT", y, size, inverse=1): as_parts(np.fft.ifft(z, length)),
        net.op("DFT", y, size, inverse=1, onesided=1): as_parts(np.fft.irfft(z, length))[..., :1],
    }
    for got, expected in zip(net.run(*wanted), wanted.values(), strict=True):
        assert_close(got, expected, 2e-6)


def test_stft():
    net, wanted = Net(), {}
    signal = net.random(2, 1500, 1)
    x = net.feed(signal)
    for length, step in [(400, 160), (64, 3), (16, 40)]:
        window = net.op("HannWindow", np.int64(length))
        frames = np.lib.stride_tricks.sliding_window_view(signal[..., 0], length, 1)[:, ::step]
        spectrum = np.fft.rfft(frames * np.hanning(length + 1)[:-1])
        wanted[net.op("STFT", x, np.int64(step), window)] = as_parts(spectrum)
    for got, expected in zip(net.run(*wanted), wanted.values(), strict=True):
        assert_close(got, expected, 2e-6)


@pytest.mark.slow
def test_a_window_whose_size_the_data_decide():
    net = Net()
    net.check(net.op("HannWindow", net.feed(np.int64(8))))


@pytest.mark.parametrize("level", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_waves_and_small_exponentials_are_accurate_everywhere(level):
    net, targets = Net(29), runnable_targets()
    special = [0, np.inf, np.nan, 1e-30, 2.0**21, 3e38]
    ranges = [np.linspace(0, 12, 2001), np.geomspace(1e-9, 1e12, 2001), np.arange(999) * np.pi / 2]
    x = np.concatenate([special, *ranges]).astype(np.float32)
    x = np.concatenate([x, -x])
    name, exact = net.feed(x), {"Sin": np.sin, "Cos": np.cos, "Expm1": np.expm1, "Log1p": np.log1p}
    results = net.run(*(net.op(op, name) for op in exact), target=targets[level % len(targets)])
    for op, got in zip(exact, results, strict=True):
        with np.errstate(all="ignore"):
            wanted = exact[op](x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, wanted, rtol=6e-7, err_msg=op)


@pytest.mark.slow
def test_bits_and_waves_on_opencl():
    net = Net(29)
    x, whole = net.input(3, 21), net.input(3, 21, dtype="int32")
    bits = net.op("BitwiseNot", net.op("BitCast", x, to=onnx.TensorProto.INT32))
    results = (net.op("BitwiseXor", bits, whole), net.op("Expm1", x), net.op("Cos", x))
    mixed, *floats = net.run(*results, target="opencl")
    values = net.feeds[x]
    assert_close(mixed, ~values.view(np.int32) ^ net.feeds[whole])
    assert_close(np.stack(floats), np.stack([np.expm1(values), np.cos(values)]))


def test_bit_casts_of_half_precision():
    net = Net(26)
    halves = net.random(19, dtype="float16")
    bits = net.op("BitCast", net.feed(halves), to=onnx.TensorProto.UINT16)
    back = net.op("BitCast", net.feed(halves.view(np.int16)), to=onnx.TensorProto.FLOAT16)
    for got, wanted in zip(net.run(bits, back), (halves.view(np.uint16), halves), strict=True):
        assert_close(got, wanted, 0)
