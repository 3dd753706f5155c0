"""Registers the pairs of an .npz file with ANTs' default SyN, and prints the seconds and the mean squared differences.

`registration_peers` runs this with an interpreter that has ANTsPy.
"""

import json
import sys
import tempfile
import time

import ants
import numpy as np

if __name__ == "__main__":
    pairs, found = np.load(sys.argv[1]), []
    with tempfile.TemporaryDirectory() as folder:
        for source, target in zip(pairs["sources"], pairs["targets"], strict=True):
            start = time.perf_counter()
            match = ants.registration(ants.from_numpy(target), ants.from_numpy(source), "SyN", outprefix=f"{folder}/a")
            found.append((time.perf_counter() - start, float(np.square(match["warpedmovout"].numpy() - target).mean())))
    print(json.dumps(found))
