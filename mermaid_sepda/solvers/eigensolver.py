"""A randomised eigensolver for a positive semi-definite operator, whose rank adapts to a tolerance.

For orthonormal rows Q, the Nystrom approximation of H is (QH)^T (Q H Q^T)^-1 (QH) = F^T F, which never exceeds H.
Q starts as a random block and grows as a block Krylov space, and F grows with it as a block Cholesky factor. The
newest block of F measures what is left of H, so the growth stops when that is below the tolerance. The cost is one
product for each row of F.

H is shifted a little while it is factorised. Rounding leaves it slightly indefinite, and pivots near zero would then
make up large eigenvalues.
"""

from collections.abc import Callable

import torch
from jaxtyping import Float
from torch import Tensor

SHIFT, STOP = 0.1, 0.8  # of the tolerance
BLOCKS = 64  # to span the whole space
SMALLEST_BLOCK = 32


def eigenpairs(
    product: Callable[[Tensor], Tensor], scale: Float[Tensor, " size"], tolerance: float, generator: torch.Generator
) -> tuple[Float[Tensor, " rank"], Float[Tensor, "rank size"]]:
    """Eigenvalues, largest first, and eigenvectors as rows, in float64. What they leave of H is below `tolerance`.

    `product` takes and returns rows. `scale` guesses how large each entry of the leading eigenvectors is.
    """
    size, shift = len(scale), SHIFT * tolerance
    width = max(SMALLEST_BLOCK, size // BLOCKS)
    bases: list[Tensor] = []
    factors: list[Tensor] = []
    block = scale.new_zeros(width, size, dtype=torch.float64)
    for rank in range(0, size, width):
        # A trace of fresh noise keeps the block of full rank once the Krylov space has run out.
        noise = torch.randn(block.shape, generator=generator).to(block)
        block = block + noise * (1e-7 * block.norm() / block.numel() ** 0.5 + 1e-30 if rank else scale)
        for basis in bases:
            block.addmm_(block @ basis.mT, basis, alpha=-1)
        block = torch.linalg.qr(block[: size - rank].mT).Q.mT.contiguous()
        bases.append(block)
        left = product(block.to(scale)).double().add_(block, alpha=shift)
        for factor in factors:
            left.addmm_(block @ factor.mT, factor, alpha=-1)
        core = block @ left.mT
        values, vectors = torch.linalg.eigh((core + core.mT) / 2)
        kept = values > max(1e-3 * tolerance, float((core - core.mT).abs().max()))  # Asymmetry is rounding error.
        factors.append((vectors[:, kept] / values[kept].sqrt()).mT @ left)
        if not kept.any() or torch.linalg.eigvalsh(factors[-1] @ factors[-1].mT)[-1] < STOP * tolerance:
            break
        block = left
    del bases
    factor = torch.cat(factors)
    del factors
    values, vectors = torch.linalg.eigh(factor @ factor.mT)
    kept = values > shift + 1e-2 * tolerance
    values, vectors = values[kept].flip(0), vectors[:, kept].flip(1)
    return values - shift, (vectors / values.sqrt()).mT @ factor
