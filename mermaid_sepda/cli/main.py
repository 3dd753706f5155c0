"""The commands and their options. Each loads the numerical libraries only once it runs, so that help is instant."""

import gc
import io
import json
import os
import signal
import sys
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Context, Option

from .. import __version__
from ..errors import InputError, SepdaError
from ..plugin import hook
from ..plugin.examples import example_names, example_settings
from . import arguments as a

TORCH_OUT_OF_MEMORY = ("can't allocate memory", "out of memory")

app = typer.Typer(add_completion=False, no_args_is_help=True, rich_markup_mode=None, pretty_exceptions_enable=False)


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
def estimate(
    context: Context,
    out: a.Out,
    files: Annotated[
        list[Path] | None,
        Argument(metavar="TEMPLATE IMAGES", help="The template, then image files, folders of them, or 4D files."),
    ] = None,
    no_template: Annotated[bool, Option("--no-template", help="All are subjects: estimate the template.")] = False,
    pairs: Annotated[Path | None, Option(metavar="TABLE", help="Visits: baseline, followup, years.")] = None,
    table: a.Table = None,
    covariates: Annotated[
        list[str] | None, Option(metavar="NAME,...", help="Columns of the table. C(site) takes numbers as categories.")
    ] = None,
    times: Annotated[str | None, Option(metavar="NAME", help="The table's column with the time of each visit.")] = None,
    labels: Annotated[
        Path | None, Option(metavar="PATH", help="Labels on the template, or a folder of some scans' own labels.")
    ] = None,
    suffix: a.Suffix = None,
    mask: a.Mask = None,
    noise: a.Noise = None,
    momentum: a.Momentum = None,
    align: a.Align = "auto",
    subject_maps: a.SubjectMaps = False,
    slices: a.Slices = None,
    settings: a.Settings = None,
    seed: a.Seed = None,
    device: a.Device = "cpu",
    scheduler: a.Scheduler = None,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Fit where, and by how much, a cohort varies.

    \b
    sepda estimate TEMPLATE IMAGES... --out DIR
    sepda estimate --no-template IMAGES... --out DIR
    sepda estimate [IMAGES...] --table FILE --covariates age,sex --out DIR
    sepda estimate --pairs TABLE --out DIR

    A single folder or 4D file needs no --no-template. A table with several rows for a subject holds visits.
    """
    if bool(files or table) == bool(pairs):
        raise InputError("Give either a template and images, or --pairs with a table of visits, or --table.")
    if (covariates or times) and not table:
        raise InputError("--covariates and --times name columns, so they need --table.")
    if pairs and no_template:
        raise InputError("--no-template does not go with --pairs, where each baseline is its follow-up's template.")
    _run("estimate", locals())


@app.command()
def score(
    context: Context,
    fit: a.Fit,
    scans: Annotated[list[Path], Argument(help="Image files, folders of them, or 4D files.")],
    out: a.Out,
    suffix: a.Suffix = None,
    table: a.Table = None,
    covariates: a.Values = None,
    labels: a.Regions = None,
    subject_maps: a.SubjectMaps = False,
    slices: a.Slices = None,
    scheduler: a.Scheduler = None,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Find whether, and where, new scans are abnormal."""
    _run("score", locals())


@app.command()
def forecast(
    context: Context,
    fit: a.Fit,
    scans: Annotated[list[Path], Argument(help="One person's visits.")],
    out: a.Out,
    times: Annotated[str, Option(metavar="T,...", help="Of each visit, in the fit's unit: years unless it says so.")],
    at: Annotated[float, Option(metavar="T", help="The time to forecast.")],
    count: Annotated[int, Option(min=2, max=a.MAX_SAMPLES, metavar="N", help="The number of draws.")] = 100,
    covariates: a.Values = None,
    labels: a.Regions = None,
    slices: a.Slices = None,
    seed: a.Seed = None,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Draw one person's future from their visits."""
    _run("forecast", locals())


@app.command()
def simulate(
    context: Context,
    template: Annotated[Path, Argument(help="An image, or the folder of an estimate to draw from its whole model.")],
    out: a.Out,
    count: Annotated[int | None, Option(min=1, max=a.MAX_SAMPLES, metavar="N", help="How many.  [default: 32]")] = None,
    noise: a.Noise = None,
    momentum: a.Momentum = None,
    labels: a.Labels = None,
    covariates: a.Values = None,
    maps: Annotated[bool, Option("--maps", help="Write each image's displacement field too.")] = False,
    appearance: Annotated[bool, Option("--appearance", help="Add a fit's variation of intensity and texture.")] = False,
    time: Annotated[float, Option(metavar="T", help="How long the flow runs, as for a fit to visits.")] = 1.0,
    settings: a.Settings = None,
    seed: a.Seed = None,
    device: a.Device = "cpu",
    scheduler: a.Scheduler = None,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Draw new subjects from a template and its noise."""
    _run("simulate", locals())


@app.command()
def register(
    context: Context,
    out: a.Out,
    source: a.Source = None,
    target: a.Target = None,
    pairs: a.Pairs = None,
    mask: a.Mask = None,
    source_mask: a.SourceMask = None,
    labels: a.Labels = None,
    target_labels: a.TargetLabels = None,
    landmarks: a.Landmarks = None,
    similarity: a.Similarity = None,
    transform: a.Transform = None,
    affine: a.Affine = None,
    initial: a.Initial = None,
    align: a.Align = "auto",
    settings: a.Settings = None,
    seed: a.Seed = None,
    device: a.Device = "cpu",
    scheduler: a.Scheduler = None,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Register two images, or a table of pairs."""
    _run("register", locals())


@app.command()
def uncertainty(
    context: Context,
    out: a.Out,
    source: a.Source = None,
    target: a.Target = None,
    pairs: a.Pairs = None,
    mask: a.Mask = None,
    source_mask: a.SourceMask = None,
    labels: a.Labels = None,
    target_labels: a.TargetLabels = None,
    landmarks: a.Landmarks = None,
    placement_sd: Annotated[float, Option(min=0, metavar="MM", help="The error of placing the landmarks.")] = 0.0,
    similarity: a.Similarity = None,
    transform: a.Transform = None,
    affine: a.Affine = None,
    initial: a.Initial = None,
    align: a.Align = "auto",
    settings: a.Settings = None,
    seed: a.Seed = None,
    device: a.Device = "cpu",
    scheduler: a.Scheduler = None,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Register two images, with error bars."""
    if placement_sd and not (landmarks or pairs):
        raise InputError("--placement-sd is the error of placing landmarks, so it needs --landmarks.")
    _run("register", locals())


@app.command()
def apply(
    context: Context,
    through: Annotated[
        list[str], Option(metavar="DIR", help="A registration's folder, or inverse:DIR. Repeat it for a chain.")
    ],
    out: a.Out,
    images: Annotated[list[Path] | None, Argument(help="Images in the space where the chain starts.")] = None,
    labels: Annotated[list[Path] | None, Option(metavar="FILE", help="A label image there. May be repeated.")] = None,
    points: Annotated[Path | None, Option(metavar="FILE", help="Points there: a table, .fcsv or .mrk.json.")] = None,
    inverse: Annotated[bool, Option("--inverse", help="Go the whole way backwards, from target to source.")] = False,
    format: a.Format = "nii.gz",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Carry images, labels and points from source to target through saved registrations."""
    if not (images or labels or points):
        raise InputError("There is nothing to carry: give images, --labels or --points.")
    _run("apply", locals())


@app.command()
def demo(
    context: Context,
    out: a.Out,
    source: Annotated[Path | None, Argument(help="An image to use in place of the shipped MNI152 slice.")] = None,
    target: Annotated[Path | None, Argument(help="The cohort drifts from SOURCE towards this image.")] = None,
    count: Annotated[int, Option(min=10, max=10_000, metavar="N", help="The number of images to simulate.")] = 500,
    settings: a.Settings = None,
    seed: a.Seed = None,
    device: a.Device = "cpu",
    overwrite: a.Overwrite = False,
    resume: a.Resume = False,
) -> None:
    """Simulate a cohort and recover its noise through mermaid."""
    _run("demo", locals())


@app.command()
def settings(
    example: Annotated[str | None, Argument(help="Give this example for mermaid scripts instead.")] = None,
    out: Annotated[Path | None, Option(metavar="PATH", help="A file or folder to write to, not the screen.")] = None,
    examples: Annotated[bool, Option("--examples", help="List the examples.")] = False,
    settings: Annotated[Path | None, Option(metavar="JSON", help="Check these settings, and start from them.")] = None,
    seed: a.Seed = None,
    device: Annotated[str, Option(metavar="NAME", help="Check that this device is available.")] = "cpu",
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a file of that name.")] = False,
) -> None:
    """Write a commented starting file with every setting."""
    if examples:
        if example or out or settings or seed is not None:
            raise InputError("--examples only lists the examples. Leave it out to show or write one.")
        for known in example_names():
            purpose = json.loads(example_settings(known).read_bytes()).get("__doc__", "")
            print(f"{known:20} {purpose.split('. ')[0].removesuffix('.')}.")
        return
    if example and settings:
        raise InputError("Start from either an example or --settings.")
    start = example_settings(example) if example else settings
    from .settings import run

    run(start, out, f"{example or 'settings'}.json", seed, device, overwrite, complete=not example)


def _run(module: str, options: dict[str, Any]) -> None:
    """Hands a command's options, by name, to `run` in its module, along with the folder for its results."""
    from ..report.folder import ResultFolder
    from .options import check_device

    context, out, overwrite, resume = (options.pop(name) for name in ("context", "out", "overwrite", "resume"))
    hook.prefer_toolbox()
    check_device(options.get("device", "cpu"))
    recorded = json.loads(json.dumps({k: v for k, v in options.items() if k != "scheduler"}, default=os.fspath))
    suffix = f".{options.pop('format', 'nii.gz')}"
    folder = ResultFolder(out, context.info_name, overwrite, suffix, resume, recorded)
    try:
        with folder:
            import_module(f".{module}", __package__).run(folder, **options)
        if folder.finished:
            print(f"This run has finished: {out / 'report.html'}")
    except BaseException as error:
        if folder.resumable:
            error.add_note("The same command with --resume finishes the run.")
            if isinstance(error, KeyboardInterrupt | SystemExit):
                print("sepda: Interrupted.", *error.__notes__, file=sys.stderr)
        raise


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # ends the run as Ctrl-C does
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # file names may hold what the terminal cannot show
    gc.set_threshold(200_000)  # importing torch and ITK makes a million objects that live on
    try:
        app(prog_name="sepda")
    except (SepdaError, OSError, MemoryError, RuntimeError) as error:
        words = " ".join([_cause(error), *getattr(error, "__notes__", [])]).split()
        sys.exit(f"sepda: {' '.join(words)}")
    finally:
        gc.freeze()  # spares the interpreter a last sweep of them


def _cause(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}." if error.filename else f"{error.strerror}."
    if isinstance(error, SepdaError | OSError):
        return str(error)
    if isinstance(error, MemoryError) or any(text in str(error) for text in TORCH_OUT_OF_MEMORY):
        return "Out of memory. Use smaller images or fewer of them."
    raise error
