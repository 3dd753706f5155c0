"""The commands and their options. Each loads the numerical libraries only once it runs, so that help is instant."""

import contextlib
import gc
import io
import json
import shutil
import signal
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer
from typer import Argument, Option

from .. import __version__
from ..errors import InputError, SepdaError
from ..plugin import hook
from ..plugin.examples import example_names, example_settings

if TYPE_CHECKING:
    from ..report.folder import ResultFolder

TORCH_OUT_OF_MEMORY = ("can't allocate memory", "out of memory")

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)

Out = Annotated[Path, Option(metavar="DIR", help="The folder for the results: new or empty.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run's results in DIR.")]
Format = Annotated[Literal["nii.gz", "nii", "nrrd", "mha"], Option(help="The format of the images written.")]
Device = Annotated[str, Option(metavar="NAME", help="Where to compute: cpu, cuda, cuda:1, ...")]
Settings = Annotated[Path | None, Option(metavar="JSON", help="mermaid settings; see `sepda settings`.")]
Noise = Annotated[Path | None, Option(metavar="JSON", help="An earlier result.json, or a settings file with noise.")]
Momentum = Annotated[Path | None, Option(metavar="FILE", help="The drift, as estimate or register wrote it.")]
Mask = Annotated[Path | None, Option(metavar="FILE", help="An image that is 0 where the scans are to be ignored.")]
Seed = Annotated[int, Option(min=0, max=2**63, metavar="N", show_default=True, help="The seed of the random draws.")]
Align = Annotated[
    Literal["auto", "world", "centre", "rigid", "affine"],
    Option(help="Place images by their headers' coordinates, by their centres, or by a fitted motion."),
]


def _version(asked: bool) -> None:
    if asked:
        print(f"mermaid_sepda {__version__}")
        raise typer.Exit


@app.callback()
def _sepda(
    version: Annotated[bool, Option("--version", callback=_version, is_eager=True, help="Show the version.")] = False,
) -> None:
    """Where does anatomy vary at random, and how far can a registration be trusted?"""


@app.command()
def demo(
    out: Out,
    source: Annotated[Path | None, Argument(help="An image to use in place of the shipped MNI152 slice.")] = None,
    target: Annotated[Path | None, Argument(help="The cohort drifts from SOURCE towards this image.")] = None,
    count: Annotated[int, Option(min=10, max=10_000, metavar="N", help="The number of images to simulate.")] = 500,
    seed: Seed = 0,
    overwrite: Overwrite = False,
) -> None:
    """Simulate a cohort and recover its noise through mermaid."""
    with _results(out, "demo", overwrite) as folder:
        from .demo import run

        run(folder, source, target, count, seed)


@app.command()
def estimate(
    out: Out,
    images: Annotated[list[Path] | None, Argument(help="Image files, folders of them, or 4D files.")] = None,
    template: Annotated[Path | None, Option(metavar="FILE", help="Estimated from the images unless given.")] = None,
    pairs: Annotated[Path | None, Option(metavar="CSV", help="Columns baseline, followup, years; no IMAGES.")] = None,
    mask: Mask = None,
    noise: Noise = None,
    momentum: Momentum = None,
    settings: Settings = None,
    align: Align = "auto",
    device: Device = "cpu",
    format: Format = "nii.gz",
    overwrite: Overwrite = False,
) -> None:
    """Fit where, and by how much, a cohort varies."""
    if bool(images) == bool(pairs):
        raise InputError("Give either images, or --pairs with a table of visits.")
    if pairs and template:
        raise InputError("--template does not go with --pairs: each subject's baseline is their template.")
    with _results(out, "estimate", overwrite, format) as folder:
        from .estimate import run

        run(folder, images or [], template, pairs, mask, noise, momentum, settings, align, device)


@app.command()
def simulate(
    template: Annotated[Path, Argument(help="An image, or the folder of an estimate to draw from its whole model.")],
    out: Out,
    count: Annotated[int | None, Option(min=1, max=100_000, metavar="N", help="How many.  [default: 32]")] = None,
    noise: Noise = None,
    momentum: Momentum = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Labels of the template, to deform with it.")] = None,
    maps: Annotated[bool, Option("--maps", help="Write each image's displacement field too.")] = False,
    time: Annotated[float, Option(metavar="T", help="How long the flow runs, as for a fit to visits.")] = 1.0,
    seed: Annotated[int | None, Option(min=0, metavar="N", help="The seed of the random draws.  [default: 0]")] = None,
    settings: Settings = None,
    device: Device = "cpu",
    format: Format = "nii.gz",
    overwrite: Overwrite = False,
) -> None:
    """Draw new subjects from a template and its noise."""
    with _results(out, "simulate", overwrite, format) as folder:
        from .simulate import run

        run(folder, template, count, noise, momentum, labels, maps, time, seed, settings, device)


@app.command()
def register(
    source: Annotated[Path, Argument(help="The moving image.")],
    target: Annotated[Path, Argument(help="The fixed image, on whose grid the results lie.")],
    out: Out,
    mask: Mask = None,
    labels: Annotated[Path | None, Option(metavar="FILE", help="Labels of the source, to carry over.")] = None,
    landmarks: Annotated[Path | None, Option(metavar="CSV", help="Target points: x, y, z or col, row, slice.")] = None,
    placement_sd: Annotated[float, Option(min=0, metavar="MM", help="The error of placing the landmarks.")] = 0.0,
    posterior: Annotated[bool, Option(help="Compute the uncertainty of the map.")] = True,
    affine: Annotated[bool | None, Option(help="Fit an affine part too.  [default: affine]")] = None,
    settings: Settings = None,
    align: Align = "auto",
    seed: Seed = 0,
    device: Device = "cpu",
    format: Format = "nii.gz",
    overwrite: Overwrite = False,
) -> None:
    """Register two images, with error bars."""
    with _results(out, "register", overwrite, format) as folder:
        from .register import run

        run(
            folder,
            source,
            target,
            mask,
            labels,
            landmarks,
            placement_sd,
            posterior,
            affine,
            settings,
            align,
            seed,
            device,
        )


@app.command()
def settings(
    name: Annotated[str | None, Argument(help="The example to show. Without it, all are listed.")] = None,
    out: Annotated[Path | None, Option(metavar="PATH", help="Copy the example to this file or folder.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file of that name.")] = False,
) -> None:
    """List, show or copy the commented example settings."""
    if name is None and out is not None:
        raise InputError(f"Name the example to copy: {', '.join(example_names())}.")
    if name is None:
        for known in example_names():
            purpose = json.loads(example_settings(known).read_bytes()).get("__doc__", "")
            print(f"{known:20} {purpose.split('. ')[0].removesuffix('.')}.")
    elif out is None:
        print(example_settings(name).read_text(), end="")
    else:
        example = example_settings(name)
        copy = out / example.name if out.is_dir() else out
        if copy.exists() and not overwrite:
            raise InputError(f"{copy} exists. Name another file, or add --overwrite.")
        print(f"Wrote {shutil.copyfile(example, copy)}")


@contextlib.contextmanager
def _results(out: Path, command: str, overwrite: bool, format: str = "nii.gz") -> Iterator["ResultFolder"]:
    from ..report.folder import ResultFolder

    hook.prefer_toolbox()
    with ResultFolder(out, command, overwrite, f".{format}") as folder:
        yield folder


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # as on Ctrl-C, unfinished files go
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names may hold what the terminal cannot show
    gc.set_threshold(200_000)  # importing torch and ITK makes a million objects that live on
    try:
        app(prog_name="sepda")
    except (SepdaError, OSError) as error:
        named = isinstance(error, OSError) and error.filename
        cause = f"{error.filename}: {error.strerror}." if isinstance(error, OSError) and named else str(error)
        sys.exit(f"sepda: {' '.join(cause.split())}")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(text in str(error) for text in TORCH_OUT_OF_MEMORY):
            raise
        sys.exit("sepda: Out of memory. Use smaller images or fewer of them.")
    finally:
        gc.freeze()  # spares the interpreter a last sweep of them
