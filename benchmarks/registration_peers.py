"""`register` against ANTs' SyN, and the eigensolver against SciPy's `eigsh`.

    SEPDA_ANTS_PYTHON=path/to/python python -m benchmarks.registration_peers [eigsh] [slices] [volume]

That interpreter needs ANTsPy. ANTs gets as many threads as torch has.
"""

import sys
from functools import partial

import numpy as np
import torch
from scipy.sparse import linalg

import mermaid_sepda as sepda
from mermaid_sepda.solvers.eigensolver import eigenpairs

from . import cases
from .pair_cases import Case
from .real_pairs import by_peer, squared_difference
from .registration import brain_pair, timed


def eigsh():
    """Errors are of the inverse of I + H, in the spectral norm. `eigsh` is told the rank that matches our error."""
    match = sepda.register(*brain_pair())
    hessian = sepda.posterior(match).woodbury.hessian
    eye = torch.eye(hessian.size, dtype=torch.float64)
    dense = (hessian @ eye.float()).double()

    def error(values, rows):
        values, rows = torch.as_tensor(values).double(), torch.as_tensor(rows).double()
        found = eye - rows.T * (values / (1 + values)) @ rows
        return float(torch.linalg.matrix_norm(found - torch.linalg.inv(eye + dense), 2))

    scale = hessian.stage.sd
    pairs, ours = timed(lambda: eigenpairs(hessian.__matmul__, scale, 0.3, torch.Generator().manual_seed(0)), 3)
    exact = torch.linalg.eigvalsh(dense)
    rank = int((exact / (1 + exact) > error(*pairs)).sum())
    operator = linalg.LinearOperator(dense.shape, lambda x: (hessian @ torch.tensor(x).float().view(1, -1))[0].numpy())
    (values, vectors), theirs = timed(lambda: linalg.eigsh(operator, rank, tol=1e-2))
    print(f"ours {ours:.2f} s, error {error(*pairs):.3f}; eigsh {theirs:.2f} s, error {error(values, vectors.T):.3f}")


def against_ants(sources, targets):
    pairs = [Case(*pair) for pair in zip(sources, targets, strict=True)]
    found = zip(pairs, by_peer("SyN", pairs), strict=True)
    seconds, mismatch = np.median([(time, squared_difference(pair, map)) for pair, (map, time) in found], 0)
    print(f"ANTs: median {seconds:.3f} s, mean squared difference {mismatch:.5f}")
    sepda.register(sources[0], targets[0], tolerance=1)
    for tolerance in (0.004, 0.03, 0.3):
        ours = []
        for source, target in zip(sources, targets, strict=True):
            match, time = timed(partial(sepda.register, source, target, tolerance=tolerance))
            ours.append((time, np.square(match.warped - target).mean(), match.jacobian.min()))
        time, mismatch, _ = np.median(ours, 0)
        print(f"ours, tolerance {tolerance}: median {time:.3f} s, mean squared difference {mismatch:.5f}", end="")
        print(f", least determinant {min(x[2] for x in ours):.2f}, {seconds / time:.2f}x")


def slices():
    images = cases.oasis()
    against_ants(images[40:50], images[50:60])


def volume():
    against_ants(*[x[None] for x in cases.volume_pair()])


if __name__ == "__main__":
    for name in sys.argv[1:] or ("eigsh", "slices", "volume"):
        print(name)
        {"eigsh": eigsh, "slices": slices, "volume": volume}[name]()
