"""Times the core on a CUDA card, with inputs and results on the card.

python -m benchmarks.gpu
"""

import time

import torch
from torch.nn.functional import interpolate

import mermaid_sepda as sepda
from mermaid_sepda.uncertainty.posterior import posterior

from . import cases


def timed(function, *arguments, runs=3, **options):
    """The best of some runs after a first, in seconds, and the result."""
    seconds = []
    for _ in range(runs + 1):
        start = time.perf_counter()
        result = function(*arguments, **options)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return min(seconds[1:]), result


def main():
    print(torch.cuda.get_device_name(), "torch", torch.__version__)
    flat, (solid, solid_noise) = cases.scene(), cases.volume()
    slice_, volume = ([torch.tensor(x).cuda() for x in (s.template, s.momentum)] for s in (flat, solid))
    noise = cases.true_noise("gaussian_hexagonal")
    large = interpolate(torch.cat([volume[0][None], volume[1]])[None], 128, mode="trilinear", align_corners=True)[0]
    for name, (image, momentum), fields, count in (
        ("128^2", slice_, noise, 32768),
        ("128^3", (large[0], large[1:]), solid_noise, 256),
    ):
        seconds, drawn = timed(sepda.simulate, image, fields, momentum, count=count, seed=0)
        on_cpu = sepda.simulate(image.cpu(), fields, momentum.cpu(), seed=0).maps[0]
        gap = (drawn.maps[0].cpu() - on_cpu).abs().max() * 127
        print(
            f"simulate {name}: {count / seconds:,.0f} images a second; {gap:.1e} voxels from the CPU's map", flush=True
        )
    del drawn
    for name, (image, momentum), fields, count in (
        ("128^2", slice_, noise, 500),
        ("128^2", slice_, noise, 5000),
        ("64^3", volume, solid_noise, 200),
    ):
        images = sepda.simulate(image, fields, momentum, count=count, seed=0).images
        seconds, _ = timed(sepda.estimate, image, images, fields, momentum)
        print(f"estimate {name}, {count} images: {seconds:.2f} s", flush=True)
    for voxel in (2, 1):
        source, target = (torch.tensor(x).cuda() for x in cases.volume_pair(voxel))
        first, match = timed(sepda.register, source, target, voxel, runs=1)
        print(f"register {voxel} mm: {first:.1f} s, least determinant {match.jacobian.min():.2f}", flush=True)
        second, post = timed(posterior, match, runs=1)
        print(f"its covariance: {second:.1f} s, rank {len(post.eigenvalues)}", flush=True)


if __name__ == "__main__":
    main()
