"""The command as a process of its own, which may trim its start-up in ways a library must not."""

import gc
import os
import shutil
import sys

from tvmdeploy.cli.main import main


def run_program() -> int:
    if sys.argv[1:2] in (["run"], ["generate"], ["compile"]):
        # Importing makes many objects and no garbage.
        gc.set_threshold(100_000)
    if sys.argv[1:2] in (["run"], ["generate"]):
        # numpy's BLAS threads spin after they start, on cores that may be about to be timed.
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
        if shutil.which("ssh"):
            # paramiko spends half its import on this optional one, to read ssh configurations.
            sys.modules["invoke"] = None  # type: ignore[assignment]
    status = main()
    # Spares the collection of every module at exit.
    gc.freeze()
    return status


if __name__ == "__main__":
    sys.exit(run_program())
