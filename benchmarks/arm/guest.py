"""Runs in the AArch64 Python: loads a model into a peer, and saves or marks an inference."""

import gc
import json
import os
import sys

import numpy as np

from benchmarks.peers.runtimes import RUNTIMES

if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    _, load = RUNTIMES[job["side"]]()
    with np.load(job["inputs"]) as arrays:
        feeds = {name: arrays[f"{name}.npy"] for name in job["input_names"]}
    run = load(job["file"], feeds, job["output_names"], 1, **job["extra"])
    outputs = run()
    if job["save"]:
        np.savez(job["save"], *outputs)
    else:
        gc.disable()
        os.getppid()
        run()
        os.getppid()
    # Emulated, the runtimes' destructors take seconds.
    os._exit(0)
