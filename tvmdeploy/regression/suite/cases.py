"""A suite once it is read: its settings, and its cases with the matrix expanded."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tvmdeploy.options import DEFAULT_LOCK_TIMEOUT_S, DEFAULT_TIMEOUT_S

# A model that generates tokens gives a case for each, with this at the end of its name.
PREFILL, DECODING = PHASES = ("prefill", "decode")


@dataclass(frozen=True)
class Settings:
    min_change_percent: float = 5.0
    launches: int = 10
    warmup: int = 3
    runs: int = 20
    max_temperature_c: float | None = None
    cooldown_s: float = 300.0
    timeout_s: float = DEFAULT_TIMEOUT_S
    compile_timeout_s: float = 3600.0
    lock_timeout_s: float = DEFAULT_LOCK_TIMEOUT_S
    keep_packages: int = 3

    @property
    def min_change(self) -> float:
        """As a fraction."""
        return self.min_change_percent / 100


@dataclass(frozen=True)
class Case:
    """One series: `name` and `on` together are unique in a suite. Paths are absolute."""

    name: str
    model: Path | None = None  # set unless the package is; relative if it is a name on a hub
    package: Path | None = None
    on: str = "local"
    ssh_config: Path | None = None
    device: str | None = None  # "cpu" or "cl"; None runs the package's first plan
    threads: int | None = None
    cpus: str | None = None
    opencl_library: str | None = None
    opencl_device: str | int | None = None
    inputs: Path | None = None
    # The sizes to measure at. A model is compiled with these dimensions open.
    dims: Mapping[str, int] = field(default_factory=dict, hash=False)
    fill_mode: str | None = None
    expected_outputs: Path | None = None
    phase: str | None = None  # of PHASES, if it generates tokens
    prompt_tokens: int | None = None
    new_tokens: int | None = None
    min_tokens_per_s: float | None = None
    # Keywords for `tvmdeploy.compile`, with the tuning records and the target that "cl" needs.
    compile_options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    # Upper limits on median_ms, p90_ms, p99_ms, load_ms, first_run_ms, peak_rss_bytes and
    # package_bytes.
    budgets: Mapping[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Suite:
    path: Path
    cases: tuple[Case, ...]
    settings: Settings = Settings()
