"""Small graphs with named dimensions: compiled once, and compared at several sizes."""

import itertools
import json
import tarfile
import tempfile
from contextlib import contextmanager

import numpy as np

import tvmdeploy
from tests.reference import TOLERANCE, Net


class OpenNet(Net):
    """`net.input("n", 8)` has the open dimension n. `net.check(y, sizes={"n": [1, 7, 64]})`."""

    def __init__(self, opset=21, seed=0):
        super().__init__(opset, seed)
        self.declared, self.makers = {}, {}

    def input(self, *shape, dtype="float32", make=None):
        """`make(shape, sizes)` gives the values for a run, where random ones would not do."""
        name = f"input{len(self.feeds)}"
        self.feeds[name], self.declared[name] = np.zeros(0, dtype), shape
        self.makers[name] = make or (lambda shape, _: self.random(*shape, dtype=dtype))
        return name

    def model(self, *outputs):
        model = super().model(*outputs)
        for info in (each for each in model.graph.input if each.name in self.declared):
            dims = info.type.tensor_type.shape.dim
            del dims[:]
            for n in self.declared[info.name]:
                dims.add(**{"dim_param" if isinstance(n, str) else "dim_value": n})
        return model

    def resize(self, **sizes):
        """Draw new inputs of these sizes."""
        for name, declared in self.declared.items():
            shape = [sizes[n] if isinstance(n, str) else n for n in declared]
            self.feeds[name] = np.asarray(self.makers[name](shape, sizes), self.feeds[name].dtype)

    @contextmanager
    def compiled(self, *outputs, **options):
        with tempfile.TemporaryDirectory() as folder:
            model = self.save(folder, *outputs)
            package = tvmdeploy.compile(model, f"{folder}/n.tar", verify=False, **options)
            with tarfile.open(package.path) as archive:
                self.manifest = json.load(archive.extractfile("mod.json"))
            yield package

    def check(self, *outputs, sizes=None, tolerance=TOLERANCE, threads=2, **options):
        """Run i takes the i-th size of each list; shorter lists repeat. Returns the templates."""
        sizes = sizes or {}
        cycles = {name: itertools.cycle(values) for name, values in sizes.items()}
        with self.compiled(*outputs, **options) as package:
            for _ in range(max(map(len, sizes.values()), default=1)):
                current = {name: next(cycle) for name, cycle in cycles.items()}
                self.resize(**current)
                try:
                    results = self.execute(package, threads)
                    self.assert_right(outputs, [results[name] for name in outputs], tolerance)
                except Exception as error:
                    error.add_note(f"at the sizes {current}")
                    raise
        return [kernel["template"] for kernel in self.kernels]

    def _rounding_bounds(self, outputs):
        return None
