"""ResNet, MobileNetV2, and the demo's small mix of the two."""

from collections.abc import Sequence

import onnx

from tvmdeploy.demo.builder import Activation, CnnBuilder, ParameterSource, seeded_parameters

IMAGENET_SHAPE = (1, 3, 224, 224)
_IMAGENET_CLASSES = 1000

# Expansion, channels, blocks and first stride of each stage.
_MOBILENET_V2_STAGES = (
    (1, 16, 1, 1),
    (6, 24, 2, 2),
    (6, 32, 3, 2),
    (6, 64, 4, 2),
    (6, 96, 3, 1),
    (6, 160, 3, 2),
    (6, 320, 1, 1),
)


def demo_network() -> onnx.ModelProto:
    net = CnnBuilder((1, 3, 160, 160), seeded_parameters(0))
    x = _resnet_stem(net, 32)
    x = _residual_block(net, "layer1", x, [(32, 3, 1), (32, 3, 1)])
    x = _residual_block(net, "layer2", x, [(64, 3, 2), (64, 3, 1)])
    x = _inverted_residual(net, "layer3", x, expansion=4, channels=64, stride=1)
    x = _inverted_residual(net, "layer4", x, expansion=4, channels=128, stride=2)
    return net.classify("fc", x, 100)


def self_test_network() -> onnx.ModelProto:
    """One layer of each common kind, so small that it compiles at once."""
    net = CnnBuilder((1, 3, 32, 32), seeded_parameters(0))
    x = _inverted_residual(net, "layer1", _resnet_stem(net, 8), expansion=2, channels=8, stride=1)
    return net.classify("fc", x, 10)


def resnet(depths: Sequence[int], bottleneck: bool, parameters: ParameterSource) -> onnx.ModelProto:
    """Parameters have the names that timm and torchvision give them."""
    net = CnnBuilder(IMAGENET_SHAPE, parameters)
    x = _resnet_stem(net, 64)
    for stage, depth in enumerate(depths):
        width = 64 << stage
        for index in range(depth):
            stride = 2 if stage > 0 and index == 0 else 1
            if bottleneck:
                convs = [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
            else:
                convs = [(width, 3, stride), (width, 3, 1)]
            x = _residual_block(net, f"layer{stage + 1}.{index}", x, convs)
    return net.classify("fc", x, _IMAGENET_CLASSES)


def mobilenet_v2(parameters: ParameterSource) -> onnx.ModelProto:
    net = CnnBuilder(IMAGENET_SHAPE, parameters)
    x = net.relu6("act1", net.batch_norm("bn1", net.conv("conv_stem", net.input, 32, 3, 2)))
    for stage, (expansion, channels, depth, first_stride) in enumerate(_MOBILENET_V2_STAGES):
        for index in range(depth):
            stride = first_stride if index == 0 else 1
            x = _inverted_residual(net, f"blocks.{stage}.{index}", x, expansion, channels, stride)
    x = net.relu6("act2", net.batch_norm("bn2", net.conv("conv_head", x, 1280, 1)))
    return net.classify("classifier", x, _IMAGENET_CLASSES)


def _resnet_stem(net: CnnBuilder, channels: int) -> Activation:
    x = net.batch_norm("bn1", net.conv("conv1", net.input, channels, 7, 2))
    return net.max_pool("maxpool", net.relu("act1", x))


def _residual_block(
    net: CnnBuilder, module: str, x: Activation, convs: Sequence[tuple[int, int, int]]
) -> Activation:
    """`convs` holds the channels, kernel size and stride of each convolution."""
    y = x
    for number, (channels, kernel, stride) in enumerate(convs, 1):
        y = net.conv(f"{module}.conv{number}", y, channels, kernel, stride)
        y = net.batch_norm(f"{module}.bn{number}", y)
        if number < len(convs):
            y = net.relu(f"{module}.act{number}", y)
    block_stride = max(stride for _, _, stride in convs)
    if block_stride > 1 or x.channels != y.channels:
        x = net.conv(f"{module}.downsample.0", x, y.channels, 1, block_stride)
        x = net.batch_norm(f"{module}.downsample.1", x)
    return net.relu(f"{module}.act{len(convs)}", net.add(module, y, x))


def _inverted_residual(
    net: CnnBuilder, module: str, x: Activation, expansion: int, channels: int, stride: int
) -> Activation:
    y, hidden = x, x.channels * expansion
    if expansion > 1:
        y = net.conv(f"{module}.conv_pw", y, hidden, 1)
        y = net.relu6(f"{module}.act1", net.batch_norm(f"{module}.bn1", y))
    y = net.conv(f"{module}.conv_dw", y, hidden, 3, stride, groups=hidden)
    y = net.relu6(f"{module}.act2", net.batch_norm(f"{module}.bn2", y))
    y = net.batch_norm(f"{module}.bn3", net.conv(f"{module}.conv_pwl", y, channels, 1))
    return net.add(module, y, x) if stride == 1 and x.channels == channels else y
