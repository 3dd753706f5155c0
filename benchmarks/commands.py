"""What a command costs beyond importing its libraries and computing, at 128 x 128: `python -m benchmarks.commands`.

Each command runs in a fresh process, three times, and the run with the least rest is shown. "Import" is the loading of
Python modules, which includes those that ITK loads on first use. "Compute" is the time inside the core's functions.
The rest is all else up to the process's end: start-up, options, reading, checking, writing, figures and the report.
"""

import json
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path

SLICE = Path(__file__).parents[1] / "mermaid_sepda/data/mni152_slice.nrrd"
NOISE = {"model": {"registration_model": {"noise": {"lattice": "hexagonal", "amplitudes": 0.01}}}}
COMMANDS = {
    "simulate, 32 images": "simulate template.nrrd --noise noise.json --out few",
    "simulate, 100 images": "simulate template.nrrd --noise noise.json --count 100 --out many",
    "simulate, 500 images": "simulate template.nrrd --noise noise.json --count 500 --out cohort",
    "estimate, 32 images": "estimate template.nrrd few/images --noise noise.json --out fit",
    "estimate, 100 images": "estimate template.nrrd many/images --noise noise.json --out fit",
    "estimate, 500 images": "estimate template.nrrd cohort/images --noise noise.json --out fit",
    "register": "register template.nrrd few/images/sample_0000.nii.gz --out match",
    "uncertainty": "uncertainty template.nrrd few/images/sample_0000.nii.gz --out bars",
    "demo": "demo --out demo",
}
COMPUTING = ("simulate", "estimate", "register", "posterior", "fit_in_mermaid")


def measured_here(arguments):
    """Runs one command as `sepda` does, and prints the seconds that it spent importing and computing."""
    import gc

    from mermaid_sepda.cli.main import main

    gc.set_threshold(200_000)  # as `main` does before it imports
    started = time.perf_counter()
    module = "pair_job" if arguments[0] in ("register", "uncertainty") else arguments[0]
    command = import_module(f"mermaid_sepda.cli.{module}")
    import itk
    import mermaid.fileio  # noqa: F401
    import nibabel  # noqa: F401

    _ = itk.ImageIOFactory, itk.ImageFileReader, itk.PyBuffer
    spent = {"import": time.perf_counter() - started, "compute": 0.0}

    def timed(function):
        def call(*args, **keywords):
            start = time.perf_counter()
            result = function(*args, **keywords)
            spent["compute"] += time.perf_counter() - start
            return result

        return call

    for name in set(COMPUTING) & set(vars(command)):
        setattr(command, name, timed(getattr(command, name)))
    sys.argv[1:] = [*arguments, "--overwrite"]
    try:
        main()
    finally:
        print(json.dumps(spent))


def run(arguments, folder):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *arguments], cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
    return time.perf_counter() - start, done.stdout


def main():
    print("| Command | Total (s) | Import | Compute | Rest (target: under 1) |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "template.nrrd").write_bytes(SLICE.read_bytes())
        Path(folder, "noise.json").write_text(json.dumps(NOISE))
        script = f"import sys; sys.path[0] = {str(SLICE.parents[2])!r}; import benchmarks.commands as c; "
        for name, line in COMMANDS.items():
            rows = []
            for _ in range(3):
                total, printed = run(["-c", script + f"c.measured_here({line.split()})"], folder)
                spent = json.loads(printed.splitlines()[-1])
                rows.append((total, spent["import"], spent["compute"], total - sum(spent.values())))
            print(
                f"| {name} | " + " | ".join(f"{s:.2f}" for s in min(rows, key=lambda row: row[-1])) + " |", flush=True
            )
        least = min(run(["-m", "mermaid_sepda", "estimate", "--help"], SLICE.parents[2])[0] for _ in range(5))
        print(f"\n`sepda estimate --help`: {least:.2f} s (target: under 0.3)")


if __name__ == "__main__":
    main()
