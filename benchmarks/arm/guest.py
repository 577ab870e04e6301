"""Runs in the AArch64 Python: loads a model into a peer, and marks its second inference."""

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
    run()
    gc.disable()
    os.getppid()
    outputs = run()
    os.getppid()
    np.savez(job["save"], *outputs)
    # Emulated, the runtimes' destructors take seconds.
    os._exit(0)
