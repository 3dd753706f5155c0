"""The same jobs done by the published method, by mermaid's own shooting and by torchsde, each as a function to time."""

import torch

from mermaid_sepda.dynamics.transport import advection, coadjoint
from mermaid_sepda.geometry.grid import Grid
from mermaid_sepda.geometry.separable import partials

from .mermaid_loop import network

PUBLISHED_STEPS, PUBLISHED_ITERATIONS, MERMAID_STEPS = 128, 80, 20


def _published(scene, case):
    from .baseline import paper_method

    shape = scene.template.shape
    basis, amplitudes = (torch.tensor(x).float() for x in paper_method.profiles(case))
    state = torch.from_numpy(scene.momentum)[None], torch.from_numpy(scene.template)[None, None]
    return paper_method, paper_method.Equations(shape, Grid(shape).step), basis, amplitudes, state


def published_sample(scene, case):
    """Draws one image."""
    method, equations, basis, amplitudes, state = _published(scene, case)
    sigma = method.noise_fields(basis, amplitudes)
    increments = torch.randn(PUBLISHED_STEPS, len(sigma), generator=torch.Generator().manual_seed(0))
    return lambda: equations.sample(state, sigma, increments / PUBLISHED_STEPS**0.5)


def published_fit(scene, case, mean):
    """Takes a given number of Adam iterations from amplitudes of 0.01, and returns the amplitudes."""
    method, equations, basis, amplitudes, state = _published(scene, case)

    def fit(iterations):
        moments = method.Moments(equations, basis, torch.full_like(amplitudes, 0.01))
        return method.estimate(moments, state, torch.from_numpy(mean), iterations).numpy()

    return fit


def mermaid_shooting(template, momentum, steps):
    """One forward pass of `lddmm_shooting_image`, with no graph kept, in `steps` Runge-Kutta steps."""
    net = network("lddmm_shooting_image", template.shape, {"forward_model": {"number_of_time_steps": steps}})
    net.m.data = torch.from_numpy(momentum)[None]
    return torch.no_grad()(lambda: net(torch.from_numpy(template)[None, None]))


class _Equations(torch.nn.Module):
    """The momentum and the displacement on the grid of `flow`, with our own operators, as torchsde takes them.

    Given `fused`, a step length, the drift is hidden in the noise term so that each stage transports once, as ours do.
    """

    noise_type, sde_type = "general", "stratonovich"

    def __init__(self, flow, fused):
        super().__init__()
        self.band, self.synthesise, self.dim, self.fused = flow.band, flow.synthesise, flow.model.grid.dim, fused

    def f_and_g_prod(self, t, y, scaled):
        band, shape = self.band, (len(y), self.dim, *self.band.nodes)
        m, moved = (part.reshape(shape) for part in y.chunk(2, 1))
        velocity, noise = band.smooth(m), self.synthesise(scaled)

        def transport(w):
            changes = coadjoint(w, m, band.spectral, partials(band.local, w)), advection(w, moved, band.local, plus=w)
            return torch.cat(changes, 1).flatten(1).neg_()

        if self.fused:
            return y.new_zeros(()).expand_as(y), transport(torch.add(noise, velocity, alpha=self.fused))
        return transport(velocity), transport(noise)


def torchsde_displacements(flow, scaled, fused=False):
    """What `flow.displacements(scaled)` gives, by torchsde's Heun. The increments cost it nothing to draw."""
    import torchsde

    (count, steps, _), dim = scaled.shape, flow.model.grid.dim
    increments = scaled.transpose(0, 1).contiguous()

    class Given(torchsde.BaseBrownian):
        dtype, device, shape, levy_area_approximation = scaled.dtype, scaled.device, increments.shape[1:], "none"

        def __call__(self, ta, tb=None, return_U=False, return_A=False):
            return increments[round(float(ta) * steps)]

        def __repr__(self):
            return "Given()"

    m = flow.momentum.flatten().expand(count, -1)
    start, equations = torch.cat([m, torch.zeros_like(m)], 1), _Equations(flow, fused / steps)
    end = torchsde.sdeint(equations, start, [0.0, 1.0], Given(), "heun", dt=1 / steps)[-1]
    return end.chunk(2, 1)[1].reshape(count, dim, *flow.band.nodes)
