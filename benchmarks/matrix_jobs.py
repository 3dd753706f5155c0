"""What each cell of the matrix does. A job times its work with `watch`, and says how well the work was done."""

import numpy as np
import torch

import mermaid_sepda as sepda
from mermaid_sepda.plugin.image_io import Cohort, read_image, write_image

from .cases import relative_error
from .measure import Stopwatch
from .mermaid_loop import described, fit_noise, network, run_model

MODES = {
    "known": {},
    "streamed": {},
    "drift unknown": {"momentum": None},
    "template unknown": {"template": None, "momentum": None},
    "layout unknown": {"noise": None},
    "nothing given": {"template": None, "noise": None, "momentum": None},
    "mean": {"method": "mean"},
    "variance": {"method": "variance"},
    "anisotropic": {"anisotropic": True},
    "centres learned": {"learn": "centres"},
    "centres and widths learned": {"learn": ("centres", "width")},
    "longitudinal": {},
    "two phases": {"phases": 2},
}
PAIRED = ("longitudinal", "two phases")


def simulate_function(watch, inputs, mode):
    arguments = inputs.template(), inputs.noise(), inputs.momentum()
    with watch:
        for first, count in inputs.parts():
            sepda.simulate(*arguments, count=count, seed=0, first=first)


def simulate_model(watch, inputs, mode):
    template, momentum = torch.from_numpy(inputs.template()), torch.from_numpy(inputs.momentum())
    sections = {"noise": described(inputs.noise()), "sampling": {"count": inputs.count}}
    with watch, torch.no_grad():
        net = network("sepda_stochastic", template.shape, sections)
        net.m.data = momentum[None]
        net(template[None, None])


def simulate_command(inputs, mode):
    given = "--settings", inputs.file("settings.json"), "--momentum", inputs.file("momentum.nii")
    return "simulate", inputs.file("source.nii"), *given, "--count", inputs.count


def _error(noise, inputs):
    """Of the amplitudes where the layout is the true one. Those over flat background are reported as 0."""
    truth = inputs.noise()
    if isinstance(noise, sepda.FieldNoise):
        return f"{len(noise.amplitudes)} fields learned"
    if not np.array_equal(noise.centres, truth.centres):
        return f"{len(noise.centres)} profiles fitted"
    table = noise.table(torch.empty(0), truth.centres.shape[1]).numpy()
    error = relative_error(table, np.broadcast_to(truth.amplitudes[:, None], table.shape))
    unseen = (table == 0).all((0, 2)).sum()
    return f"error {error:.3f}, {unseen} profiles at 0" if unseen else f"error {error:.3f}"


def _estimate(watch, inputs, mode):
    arguments = {"template": inputs.template(), "noise": inputs.layout(), "momentum": inputs.momentum()} | MODES[mode]
    if mode in PAIRED:
        arguments |= zip(("template", "images", "intervals"), inputs.visits(), strict=True)
    else:
        arguments["images"] = inputs.stream() if mode == "streamed" else inputs.images()
    with watch:
        return sepda.estimate(**arguments)


def estimate_function(watch, inputs, mode):
    return _error(_estimate(watch, inputs, mode).noise, inputs)


def estimate_model(watch, inputs, mode):
    images, momentum = inputs.images(), None if mode == "drift unknown" else inputs.momentum()
    template, options = inputs.template(), {"use_multi_scale": mode == "multi-scale"}
    if mode.startswith("sepda_"):
        images, options = images.mean(0, keepdims=True), {"model": mode.removesuffix(", one target")}
    with watch:
        noise = fit_noise(template, images, inputs.layout(), momentum, **options)
    return _error(noise, inputs)


def estimate_command(inputs, mode):
    if mode == "nothing given":
        return "estimate", "--no-template", inputs.file("scans")
    given = "--settings", inputs.file("settings.json"), "--momentum", inputs.file("momentum.nii")
    return "estimate", inputs.file("source.nii"), inputs.file("scans"), *given


def _correlations(source, warped, target):
    before, after = (np.corrcoef(np.ravel(image), target.ravel())[0, 1] for image in (source, warped))
    return f"correlation {before:.2f} to {after:.2f}"


def register_function(watch, inputs, mode):
    source, target = inputs.pair()
    with watch:
        match = sepda.register(source, target)
    return _correlations(source, match.warped, target) + "; **not converged**" * (not match.converged)


def register_model(watch, inputs, mode):
    source, target = inputs.pair()
    with watch:
        pair = run_model("epdiff_laplace", source[None], target[None])
    return _correlations(source, pair.get_warped_image().detach().numpy(), target)


def register_command(inputs, mode):
    return "register", inputs.file("source.nii"), inputs.file("target.nii")


def _posterior(watch, match):
    with watch:
        post = sepda.posterior(match)
        spread = np.median(post.sd)
    return f"rank {len(post.eigenvalues)}, median SD {spread:.2g}"


def posterior_function(watch, inputs, mode):
    return _posterior(watch, sepda.register(*inputs.pair()))


def posterior_model(watch, inputs, mode):
    source, target = inputs.pair()
    return _posterior(watch, run_model("epdiff_laplace", source[None], target[None]))


def posterior_command(inputs, mode):
    return "uncertainty", inputs.file("source.nii"), inputs.file("target.nii")


def reading_function(watch, inputs, mode):
    with watch:
        for _ in Cohort([inputs.file("scans")], read_image(inputs.file("source.nii"))):
            pass


def writing_function(watch, inputs, mode):
    for i, image in enumerate(inputs.stream()):
        with watch:
            write_image(inputs.file(f"written-{i}.nii.gz"), image, inputs.geometry)


def report_function(watch, inputs, mode):
    """The images, tables, figures and page that `sepda estimate` writes."""
    fit = _estimate(Stopwatch(), inputs, "streamed")
    with watch:
        fit.save(inputs.file("report"), inputs.geometry)
