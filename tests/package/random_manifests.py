"""Seeded manifests that the schema accepts, with every optional part. None of them can run."""

import operator
import random
from dataclasses import replace

from tests.package.samples import TARGET
from tvmdeploy.package import manifest as m
from tvmdeploy.package import plan as p
from tvmdeploy.package.sizes import DTYPES
from tvmdeploy.sizes import Symbol, maximum, minimum


def random_manifest(seed):
    return _Draw(seed).manifest()


class _Draw(random.Random):
    count = 0

    def name(self):
        self.count += 1
        return self.choice(["x", 'a "b"', "é/😀"]) + str(self.count)

    def some(self, make, least=0, most=2):
        return tuple(make() for _ in range(self.randint(least, most)))

    def maybe(self, make, otherwise=None):
        return make() if self.random() < 0.4 else otherwise

    def numbers(self, least=0, most=3):
        return self.some(lambda: self.randrange(9), least, most)

    def size(self, symbols, depth=2):
        if not symbols or self.random() < 0.3:
            return self.randrange(9)
        if not depth or self.random() < 0.5:
            return self.choice(symbols).size
        left, right = (self.size(symbols, depth - 1) for _ in range(2))
        functions = [operator.add, operator.mul, maximum, minimum, lambda a, b: a // (b + 1)]
        return self.choice(functions)(left, right)

    def shape(self, symbols, least=0):
        return self.some(lambda: self.size(symbols), least, 3)

    def spec(self, symbols=(), is_output=False):
        spec = m.TensorSpec.of(self.name(), self.choice(list(DTYPES)), self.shape(symbols))
        has_length = is_output and spec.shape and self.random() < 0.4
        return replace(spec, length=m.Length(0, len(spec.shape) - 1)) if has_length else spec

    def tensor(self, symbols):
        scope = "global.texture" if self.random() < 0.03 else p.BUFFER_SCOPE
        place = self.randrange(9), self.size(symbols), self.choice(list(p.DEVICE_TYPES))
        return p.Tensor(self.choice(list(DTYPES)), self.shape(symbols), *place, scope)

    def info(self, symbols):
        def held():
            place = self.randrange(2), self.maybe(lambda: self.shape(symbols)), self.size(symbols)
            return p.HeldTensor(self.name(), self.shape(symbols), *place)

        launches = self.some(lambda: p.Launch(self.name(), self.shape(symbols, 3), self.numbers(3)))
        flops, holds = self.randrange(1 << 50), self.maybe(lambda: self.some(held))
        sizes = self.shape(symbols), *(self.maybe(lambda: self.size(symbols)) for _ in range(2))
        return p.StepInfo(self.name(), self.some(self.name), flops, holds, launches, *sizes)

    def reference(self, nodes):
        node = self.choice([at for at, node in enumerate(nodes) if node.outputs])
        return p.Ref(node, self.randrange(len(nodes[node].outputs)))

    def add_steps(self, nodes, count, symbols, delegates):
        """Appends `count` nodes, which include the bodies of the branches and loops among them."""
        end = len(nodes) + count
        while (room := end - len(nodes) - 1) >= 0:
            first = self.randint(0, room)
            second = self.randint(0, room - first)
            size, sources = self.size(symbols), self.some(self.name)
            kind, *own = self.choice(
                [(p.KernelStep, self.name()), (p.CopyStep,), (p.ViewStep,)] * 2
                + [(p.BranchStep, size, first, second), (p.LoopStep, size, first)]
                + [(p.CheckStep, size, "<=", self.size(symbols), self.name(), sources)]
                + [(p.SizeStep, s.name, self.choice([size, None]), sources) for s in symbols]
                + [(p.RandomStep, symbol.name) for symbol in symbols]
                + [(p.DelegateStep, delegate.name) for delegate in delegates]
            )
            inputs = self.some(lambda: self.reference(nodes))
            is_control = issubclass(kind, p.ControlStep)
            outputs = () if is_control else self.some(lambda: self.tensor(symbols), 1)
            info = None if kind is p.ViewStep or is_control else self.info(symbols)
            nodes.append(kind(self.name(), inputs, outputs, *own, info=info))
            for body in own[1:] if kind in (p.BranchStep, p.LoopStep) else ():
                self.add_steps(nodes, body, symbols, delegates)

    def variant(self, inputs, outputs, symbols, state):
        options = self.maybe(lambda: {self.name(): self.name()}, {})
        delegates = self.some(lambda: m.Delegate(self.name(), "qnn", self.name(), options), 0, 1)
        arguments = [(p.Input, spec.name) for spec in inputs] + [(p.Weight, self.name())]
        arguments += [(p.State, spec.name) for spec in state if self.random() < 0.5]
        nodes = [kind(name, (), (self.tensor(symbols),)) for kind, name in arguments]
        if self.random() < 0.3:
            steps = self.some(lambda: p.Derivation(self.name(), (self.name(),), self.numbers()), 1)
            nodes.append(p.DerivedWeight(self.name(), (), (self.tensor(symbols),), steps))
        self.add_steps(nodes, self.randint(1, 6), symbols, delegates)
        plan = p.Plan(tuple(nodes), tuple(self.reference(nodes) for _ in outputs), self.count)
        kinds = set(map(type, nodes))
        uses = {
            "symbols": symbols or any(issubclass(kind, p.ControlStep) for kind in kinds),
            "state": p.State in kinds,
            "derived_weights": p.DerivedWeight in kinds,
            "delegates": p.DelegateStep in kinds,
            "images": any(tensor.scope != p.BUFFER_SCOPE for tensor in plan.tensors),
        }
        features = tuple(name for name, is_used in uses.items() if is_used)
        requires = m.Requirements(self.some(self.name), self.some(self.name), features)
        device = self.choice(list(p.DEVICE_TYPES))
        return m.Variant(self.name(), device, plan, requires, self.maybe(self.program), delegates)

    def program(self):
        return m.OpenClProgram.of(self.name(), self.choice(["", "-w"]), self.some(self.name))

    def method(self, state):
        symbols = self.some(
            lambda: Symbol(self.name(), self.randrange(3), self.choice([None, 9]), 5)
        )
        inputs = self.some(lambda: self.spec(symbols))
        outputs = self.some(lambda: self.spec(symbols, is_output=True), 1)
        variants = self.some(lambda: self.variant(inputs, outputs, symbols, state), 1)
        return m.Method(self.name(), inputs, outputs, variants, symbols)

    def manifest(self):
        def frozen():
            return m.FrozenInput(self.name(), "int8", (1,), "0" * 64, self.maybe(lambda: "2a"))

        state = self.some(self.spec)
        return m.Manifest(
            TARGET,
            self.some(lambda: self.method(state), 1, 3),
            state,
            self.choice([4, 64]),
            self.maybe(self.program),
            frozen_inputs=self.some(frozen),
            checks=self.maybe(lambda: {self.name(): "host"}, {}),
            tuning=self.maybe(lambda: {"found": 1, "kernels": 2, "devices": [self.name()]}),
        )
