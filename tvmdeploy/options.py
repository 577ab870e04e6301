"""Choices and defaults that the library and the command line share. Imports nothing."""

# tvmc and rtvm spell these differently, so both spellings work.
PROCESSORS = {"cpu": "cpu", "llvm": "cpu", "cl": "opencl", "opencl": "opencl"}
EVERY_PLAN = "all"
FILL_MODES = ("random", "zeros", "ones")
OUTPUT_KEYS = ("name", "position")

DEFAULT_REPEAT = 10
DEFAULT_TIMEOUT_S = 600.0
DEFAULT_LOCK_TIMEOUT_S = 1800.0
# Where `python -m tvm.exec.rpc_tracker` listens. tvmc assumed 9090, which is that of a server.
DEFAULT_TRACKER_PORT = 9190
