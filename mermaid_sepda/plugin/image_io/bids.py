"""One image of each person in a BIDS dataset."""

from pathlib import Path

from ...errors import InputError
from .formats import NIFTI, stem_of, suffix_of

USUAL = "T1w"


def is_bids(root: Path) -> bool:
    described = (root / "dataset_description.json").exists() and any(root.glob("sub-*/"))
    return described or any(root.glob("sub-*/anat/")) or any(root.glob("sub-*/ses-*/anat/"))


def bids_images(root: Path, suffix: str | None) -> tuple[list[Path], dict[Path, str]]:
    """Each person's first image with `suffix`, and the reason for leaving out each other image and top folder.

    Without a `suffix` it is T1w, or else the only one that the anatomical images have.
    """
    files = sorted(file for person in root.glob("sub-*/") for file in person.rglob("sub-*") if suffix_of(file) in NIFTI)
    if suffix is None:
        kinds = {stem_of(file).rpartition("_")[2]: file.parent.name == "anat" for file in files}
        choices = [kind for kind, anatomical in kinds.items() if anatomical or not any(kinds.values())]
        if len(choices) > 1 and USUAL not in choices:
            raise InputError(f"{root} is a BIDS dataset with {', '.join(choices)} images. Choose with --suffix.")
        suffix = choices[0] if len(choices) == 1 else USUAL
    end = "_" + suffix.casefold().removeprefix("_")
    first: dict[str, Path] = {}
    others = {folder: "not a subject's folder" for folder in root.glob("[!.]*/") if not folder.name.startswith("sub-")}
    for file in files:
        if not (stem_of(file).casefold().endswith(end) or file.name.casefold().endswith(end)):
            others[file] = f'does not end in "{suffix}"'
        elif first.setdefault(file.relative_to(root).parts[0], file) != file:
            others[file] = "a further session or run of one person"
    return list(first.values()), others
