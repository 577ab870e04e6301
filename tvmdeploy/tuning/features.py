"""Describes configurations by numbers that mean the same across the kernels of one template."""

import dataclasses
import math
from typing import Any

import numpy as np

from tvmdeploy.backends.cpu.gemm import GemmConfig
from tvmdeploy.backends.opencl.gemm import OpenClGemmConfig
from tvmdeploy.backends.opencl.winograd import OpenClWinograd
from tvmdeploy.backends.template import Template
from tvmdeploy.compiler.choices import ConfigDecision
from tvmdeploy.sizes import ceil_div, round_up, typical


def config_features(decision: ConfigDecision) -> np.ndarray:
    """A row for each configuration. The first column is the template's own estimate."""
    template = decision.template
    domain = [typical(n) for n in template.domain(decision.epilogue) or (1,)]
    columns, rows = domain[-1], math.prod(domain[:-1])
    depth = typical(template.flops) / (2 * rows * columns)
    shape = [rows, columns, depth, decision.backend.epilogue_cycles(decision.epilogue)]
    estimates = [
        template.estimate(config, decision.backend.processor) + 1 for config in decision.space
    ]
    return np.array(
        [
            [
                estimate / estimates[0],
                *_knob_values(config),
                *_product_features(template, config, rows, columns, depth),
                *shape,
            ]
            for config, estimate in zip(decision.space, estimates, strict=True)
        ],
        np.float32,
    )


def _knob_values(config: Any) -> list[int]:
    if not dataclasses.is_dataclass(config):
        return [int(config)]
    return [number for knob in vars(config).values() for number in _knob_values(knob)]


def _product_features(
    template: Template[Any, Any], config: Any, rows: int, columns: int, depth: float
) -> list[float]:
    if isinstance(template, OpenClWinograd):
        product = template.product(config.step)
        config, rows, depth = (
            config.product,
            typical(product.left.rows.size),
            typical(product.depth),
        )
    return _tile_features(config, rows, columns, depth)


def _tile_features(config: Any, rows: int, columns: int, depth: float) -> list[float]:
    """Products and ratios of the knobs, which trees are slow to discover."""
    if (tile := getattr(config, "tile", None)) is None:
        return []
    down, across = ceil_div(rows, tile.rows), ceil_div(columns, tile.columns)
    features = [
        tile.rows * tile.vectors,
        tile.rows * tile.columns,
        tile.rows * tile.vectors / (tile.rows + tile.vectors),
        across * tile.columns / columns,
        tile.columns * depth,
    ]
    if isinstance(config, GemmConfig):
        features += [config.block_tiles * tile.rows * depth, config.block_tiles / down]
    elif isinstance(config, OpenClGemmConfig):
        launched = round_up(down, config.group_rows) * round_up(across, config.group_columns)
        tiles = config.group_rows * config.group_columns
        features += [config.work_group, launched / tiles, launched / (down * across)]
    return features
