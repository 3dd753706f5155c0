"""Add mermaid, the start-up hook and the example settings to every wheel, editable or not.

mermaid cannot be a dependency: its only release has a malformed requirement that pip and uv refuse to resolve.
uv can still unpack it, so its packages travel unchanged in a folder that the `.pth` file appends to the path.
"""

import ast
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from setuptools import setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.editable_wheel import editable_wheel
from uv import find_uv_bin
from wheel.wheelfile import WheelFile

MERMAID = "mermaid==0.3.2"
SHA256 = "4632b4584d528e3d2c79f9557ebf9e618f3a264318312b5de6004e6e3c84cf49"
PACKAGES = ["mermaid", "mermaid_apps", "mermaid_demos", "mermaid_experiments", "mermaid_settings"]
BUNDLE = "mermaid_sepda_bundle"  # known to plugin/hook.py
PTH = f"""{BUNDLE}
import os; os.environ.get("MERMAID_SEPDA_HOOK") == "0" or __import__("mermaid_sepda")
"""


def index_settings() -> dict[str, str]:
    """pip's index and certificate settings, under the names by which uv reads them."""
    # -E steps out of pip's build isolation. Where uv is the installer there may be no pip, and then no lines.
    listing = subprocess.run([sys.executable, "-E", "-m", "pip", "config", "list"], capture_output=True, text=True)
    pip = {key: ast.literal_eval(value) for key, value in (line.split("=", 1) for line in listing.stdout.splitlines())}
    names = {"index-url": "UV_INDEX_URL", "extra-index-url": "UV_EXTRA_INDEX_URL", "cert": "SSL_CERT_FILE"}
    return {
        name: pip[f"{section}.{option}"]
        for section in ("global", "install", ":env:")
        for option, name in names.items()
        if f"{section}.{option}" in pip
    }


def unpack_mermaid(folder: Path) -> None:
    if local := os.environ.get("MERMAID_WHEEL"):
        if hashlib.sha256(Path(local).read_bytes()).hexdigest() != SHA256:
            sys.exit(f"MERMAID_WHEEL: {local} is not the released wheel of {MERMAID}; its SHA-256 hash differs.")
        shutil.unpack_archive(local, folder, "zip")
        return
    command = [find_uv_bin(), "pip", "install", "--python", sys.executable, "--target", str(folder), "--no-deps"]
    command += ["--require-hashes", "--index-strategy", "unsafe-first-match", "--link-mode", "copy", "-r", "-"]
    done = subprocess.run(
        command, input=f"{MERMAID} --hash=sha256:{SHA256}\n", text=True, env=index_settings() | dict(os.environ)
    )
    if done.returncode:
        sys.exit(
            f"Could not fetch {MERMAID}. To build offline, set MERMAID_WHEEL to the absolute path of its wheel file."
        )


def complete(wheel: Path, editable: bool) -> None:
    with tempfile.TemporaryDirectory(dir=wheel.parent) as scratch:
        root, mermaid = Path(scratch, "root"), Path(scratch, "mermaid")
        with WheelFile(wheel) as archive:
            archive.extractall(root)
        unpack_mermaid(mermaid)
        (root / BUNDLE).mkdir()
        for package in PACKAGES:  # without its metadata, which `pip check` could not parse
            (mermaid / package).rename(root / BUNDLE / package)
        next(mermaid.glob("*.dist-info/LICENSE")).rename(root / BUNDLE / "LICENSE")
        (root / "mermaid_sepda.pth").write_text(PTH)
        if not editable:
            (root / "mermaid_sepda/settings").mkdir()
            for example in Path("settings").glob("*.json"):
                (root / "mermaid_sepda/settings" / example.name).write_bytes(example.read_bytes())
        with WheelFile(wheel, "w") as archive:
            archive.write_files(root)


def completing(command: type) -> type:
    class Completing(command):
        def run(self) -> None:
            super().run()
            wheel = max(Path(self.dist_dir).glob("mermaid_sepda-*.whl"), key=os.path.getmtime)
            complete(wheel, editable=command is editable_wheel)

    Completing.__name__ = command.__name__
    return Completing


setup(cmdclass={"bdist_wheel": completing(bdist_wheel), "editable_wheel": completing(editable_wheel)})
