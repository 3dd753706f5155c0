"""The options that several commands share, as typer declares them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

MAX_SAMPLES = 100_000

Out = Annotated[Path, Option(metavar="DIR", help="The folder for the results: new or empty.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an earlier run's results in DIR, and nothing else.")]
Resume = Annotated[bool, Option("--resume", help="Finish the same command's interrupted run in DIR.")]
Format = Annotated[Literal["nii.gz", "nii", "nrrd", "mha"], Option(help="The format of the images written.")]
Device = Annotated[str, Option(metavar="NAME", help="Where to compute: cpu, cuda, cuda:1, ...")]
Scheduler = Annotated[str | None, Option(metavar="ADDRESS", help="A Dask scheduler's address, or its scheduler file.")]
Settings = Annotated[Path | None, Option(metavar="JSON", help="mermaid settings; see `sepda settings`.")]
Noise = Annotated[Path | None, Option(metavar="JSON", help="An earlier result.json, or a settings file with noise.")]
SubjectMaps = Annotated[bool, Option("--subject-maps", help="Write each subject's maps and warped image too.")]
Slices = Annotated[str | None, Option(metavar="COL,ROW,SLICE", help="The voxel through which figures cut a volume.")]
Momentum = Annotated[Path | None, Option(metavar="FILE", help="The drift, as estimate or register wrote it.")]
Mask = Annotated[Path | None, Option(metavar="FILE", help="An image that is 0 where the scans are to be ignored.")]
Seed = Annotated[
    int | None, Option(min=0, max=2**63 - 1, metavar="N", help="The seed of any random draws.  [default: 0]")
]
Align = Annotated[
    Literal["auto", "world", "centre", "rigid", "affine"],
    Option(help="Place images by their headers' coordinates, by their centres, or by a fitted motion."),
]
Suffix = Annotated[
    str | None, Option(metavar="TEXT", help="Take only scans whose file name or DICOM series ends in this, as T1w.")
]
Fit = Annotated[Path, Argument(help="The folder of an estimate.")]
Table = Annotated[Path | None, Option(metavar="FILE", help="A spreadsheet with a row for each scan.")]
Values = Annotated[list[str] | None, Option(metavar="NAME=VALUE,...", help="Of a fit's covariates, as age=70,sex=F.")]
Regions = Annotated[Path | None, Option(metavar="FILE", help="Labels on the template.  [default: the fit's]")]
Source = Annotated[Path | None, Argument(help="The moving image.")]
Target = Annotated[Path | None, Argument(help="The fixed image, on whose grid the results lie.")]
Labels = Annotated[Path | None, Option(metavar="FILE", help="Labels of the source or template, to deform with it.")]
Landmarks = Annotated[Path | None, Option(metavar="FILE", help="Target points: a table, .fcsv or .mrk.json.")]
Pairs = Annotated[Path | None, Option(metavar="TABLE", help="Many pairs: columns source, target, and any other files.")]
SourceMask = Annotated[
    Path | None, Option(metavar="FILE", help="An image that is 0 where the source is to be ignored.")
]
TargetLabels = Annotated[
    Path | None, Option(metavar="FILE", help="Labels of the target, for Dice and surface distance.")
]
Initial = Annotated[Path | None, Option(metavar="FILE", help="A linear transform of ITK or ANTs to start from.")]
Similarity = Annotated[
    Literal["auto", "ssd", "robust", "lncc", "mi", "multimodal"] | None,
    Option(help="The likelihood.  [default: auto, chosen from the images]"),
]
Transform = Annotated[
    Literal["auto", "rigid", "affine", "stationary", "geodesic"] | None,
    Option(help="What is fitted.  [default: auto, an affine part and a deformation]"),
]
Affine = Annotated[bool | None, Option(help="Fit an affine part too.  [default: affine]")]
