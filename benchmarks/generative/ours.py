"""tvmdeploy's side. It is imported late, since the peers' environment has no tvmdeploy."""

import contextlib


class Runner:
    """The runner is a process of its own, which streams tokens to this one."""

    def __init__(self, file: str, threads: int) -> None:
        from tvmdeploy.execution.generation import host_generator
        from tvmdeploy.package import Package

        self.package, self._held = Package(file), contextlib.ExitStack()
        opened = host_generator(self.package, ["--device=cpu", f"--threads={threads}"])
        self.generator = self._held.enter_context(opened)

    def peak_bytes(self) -> int:
        return self.generator.report().peak_rss_bytes
