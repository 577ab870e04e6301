"""What all workloads have in common."""

from abc import ABC, abstractmethod

from tvmdeploy.sizes import Shape, Size
from tvmdeploy.workloads.epilogue import Epilogue

# Marks a field that only guides the choice of a configuration. Tuning records leave it out.
HINT = {"hint": True}


class Workload(ABC):
    """A frozen description of what one kernel computes, and of where its inputs lie.

    Tuning records name a workload by its `name` and its fields, so neither may be renamed.
    """

    name: str

    @abstractmethod
    def domain(self, epilogue: Epilogue) -> Shape | None:
        """The shape in which results are indexed for the epilogue. Vectors lie on the last axis."""

    @property
    def flops(self) -> Size:
        return 0

    @property
    def details(self) -> str:
        """The sizes that `domain` does not show, for people to read."""
        return ""

    def accepts(self, epilogue: Epilogue) -> bool:
        """Whether the epilogue can run here with whole-vector loads and stores."""
        domain = self.domain(epilogue)
        for access in epilogue.accesses:
            axes = None if domain is None else access.split(domain)
            if axes is None or not axes[-1].is_linear or axes[-1].inner_stride not in (0, 1):
                return False
        return True
