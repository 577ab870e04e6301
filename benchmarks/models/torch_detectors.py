"""Detectors with non-maximum suppression inside, and seeded weights."""

import importlib
from typing import Any

torch: Any = importlib.import_module("torch")
nn = torch.nn

_CLASSES, _BINS = 80, 16
_STRIDES = (8, 16, 32)
_MIN_SCORE, _MAX_OVERLAP, _MAX_DETECTIONS = 0.25, 0.45, 300


def _conv(inputs: int, outputs: int, size: int, stride: int = 1) -> Any:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU())


class _CrossStage(torch.nn.Module):
    def __init__(self, inputs: int, outputs: int, depth: int) -> None:
        super().__init__()
        half = outputs // 2
        self.first, self.last = _conv(inputs, outputs, 1), _conv((2 + depth) * half, outputs, 1)
        blocks = (nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(depth))
        self.blocks = nn.ModuleList(blocks)

    def forward(self, x: Any) -> Any:
        parts = list(self.first(x).chunk(2, 1))
        for block in self.blocks:
            parts.append(parts[-1] + block(parts[-1]))
        return self.last(torch.cat(parts, 1))


class Yolo(torch.nn.Module):
    """With the widths of YOLOv8n. Its images' sides are multiples of 32."""

    def __init__(self) -> None:
        super().__init__()
        self.stem = nn.Sequential(_conv(3, 16, 3, 2), _conv(16, 32, 3, 2), _CrossStage(32, 32, 1))
        self.stages = nn.ModuleList(
            nn.Sequential(_conv(width // 2, width, 3, 2), _CrossStage(width, width, depth))
            for width, depth in ((64, 2), (128, 2), (256, 1))
        )
        self.squeeze, self.pooled = _conv(256, 128, 1), _conv(512, 256, 1)
        self.up = nn.ModuleList([_CrossStage(384, 128, 1), _CrossStage(192, 64, 1)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([_CrossStage(192, 128, 1), _CrossStage(384, 256, 1)])
        self.boxes, self.classes = (
            nn.ModuleList(
                nn.Sequential(_conv(width, n, 3), _conv(n, n, 3), nn.Conv2d(n, n, 1))
                for width in (64, 128, 256)
            )
            for n in (4 * _BINS, _CLASSES)
        )
        for head in self.classes:  # so that a few dozen places pass the threshold
            nn.init.normal_(head[-1].weight, std=0.15)
            nn.init.constant_(head[-1].bias, -6.0)

    def _features(self, image: Any) -> list[Any]:
        levels = [self.stem(image)]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.squeeze(levels[3])]
        for _ in range(3):
            pools.append(nn.functional.max_pool2d(pools[-1], 5, 1, 2))
        tops = [self.pooled(torch.cat(pools, 1))]
        for merge, skip in zip(self.up, levels[2:0:-1], strict=True):
            larger = nn.functional.interpolate(tops[-1], scale_factor=2.0)
            tops.append(merge(torch.cat([larger, skip], 1)))
        features = [tops[2]]
        for shrink, merge, skip in zip(self.shrink, self.down, tops[1::-1], strict=True):
            features.append(merge(torch.cat([shrink(features[-1]), skip], 1)))
        return features

    def forward(self, image: Any) -> tuple[Any, Any, Any]:
        corners, logits = [], []
        heads = zip(self._features(image), self.boxes, self.classes, _STRIDES, strict=True)
        for x, boxes, classes, stride in heads:
            rows, columns = (torch.arange(n, dtype=x.dtype) + 0.5 for n in x.shape[2:])
            grid = torch.meshgrid(rows, columns, indexing="ij")
            centres = torch.stack(grid[::-1]).flatten(1)
            bins = boxes(x)[0].reshape(4, _BINS, -1).softmax(1)
            reach = (bins * torch.arange(_BINS, dtype=x.dtype)[:, None]).sum(1)
            corners.append(torch.cat([centres - reach[:2], centres + reach[2:]]) * stride)
            logits.append(classes(x)[0].flatten(1))
        scores, labels = torch.cat(logits, 1).sigmoid().max(0)
        is_likely = scores > _MIN_SCORE
        found, scores, labels = (x[is_likely] for x in (torch.cat(corners, 1).T, scores, labels))
        apart = found + 4096 * labels[:, None]  # boxes of different classes never overlap
        kept = _torchvision().ops.nms(apart, scores, _MAX_OVERLAP)[:_MAX_DETECTIONS]
        return found[kept], scores[kept], labels[kept]


def faster_rcnn() -> Any:
    """torchvision's, on MobileNetV3. It resizes, proposes, pools regions and suppresses."""
    detection = _torchvision().models.detection
    return detection.fasterrcnn_mobilenet_v3_large_320_fpn(weights=None, weights_backbone=None)


def _torchvision() -> Any:
    return importlib.import_module("torchvision")
