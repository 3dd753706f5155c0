"""Bad and oversized input, given to the real command in a process whose memory is capped."""

import json
import os
import subprocess
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest

import mermaid_sepda as sepda
from tests.cli_cases import NOISE, furnish

SCRIPT = """
import json, resource, sys
from mermaid_sepda.cli import cohort_inputs, estimate, register, simulate
from mermaid_sepda.cli.main import main

cohort_inputs.read_with_gaps("template.nii.gz")
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
for arguments in json.loads(sys.argv[1]):
    sys.argv[1:] = [*arguments.split(), "--out", "out"]
    try:
        main()
    except SystemExit as end:
        print(json.dumps(end.code))
"""
SETTINGS = {
    "pitch": {"noise": {"pitch": 1e-5, "amplitudes": 0.01}},
    "order": {"noise": {"type": "sinusoidal", "order": 10**6}},
    "centres": {"noise": {"centres": [[0.5, 0.5]] * 3000, "width": 0.1}},
    "count": {"noise": NOISE, "sampling": {"count": 10**9}},
    "steps": {"noise": NOISE, "sampling": {"steps": 10**9}},
    "narrow": {"noise": NOISE | {"width": 1e-7}},
    "drift": {"noise": NOISE, "momentum": {"file": "huge.npy"}},
}
CASES = {
    "estimate template.nii.gz drawn/images huge.nii": "huge.nii has 2000 x 2000 x 2000 voxels, past the limit",
    "estimate huge.nrrd drawn/images": "huge.nrrd has 8000 x 8000 x 8000 voxels, past the limit",
    "register huge.mha template.nii.gz": "huge.mha has 900000 x 900000 voxels, past the limit",
    "uncertainty template.nii.gz long.nii": "long.nii has 256 x 256 x 256 x 30000 voxels, past the limit",
    "estimate template.nii.gz drawn/images cut.nii.gz": "cut.nii.gz cannot be read",
    "estimate template.nii.gz drawn/images empty.nii": "empty.nii is empty",
    "estimate template.nii.gz drawn/images nan.nii": "nan.nii contains NaN",
    "estimate template.nii.gz drawn/images volume.nii": "volume.nii is 3D",
    "simulate template.nii.gz --settings pitch.json": "limit of 2048 profiles",
    "estimate drawn/images --settings order.json": "noise.order: should be less than or equal to 45",
    "estimate drawn/images --settings centres.json": "2048 profiles",
    "simulate template.nii.gz --settings count.json": "sampling.count: should be less than or equal to 100000",
    "simulate template.nii.gz --settings steps.json": "sampling.steps",
    "simulate template.nii.gz --settings narrow.json": "width",
    "simulate template.nii.gz --settings drift.json": "huge.npy",
}


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory is set through /proc and RLIMIT_AS")
def test_faults_and_limits_are_one_line_under_a_memory_cap(tmp_path):
    furnish(tmp_path, 4)
    for name, shape in (("huge.nii", (2000,) * 3), ("long.nii", (256, 256, 256, 30_000))):
        header = nibabel.Nifti1Header()
        header.set_data_shape(shape)
        (tmp_path / name).write_bytes(header.binaryblock + bytes(100))
    nrrd = "NRRD0004\ntype: float\ndimension: 3\nsizes: 8000 8000 8000\nendian: little\nencoding: raw\n\n1234"
    (tmp_path / "huge.nrrd").write_text(nrrd)
    meta = (
        "ObjectType = Image\nNDims = 2\nDimSize = 900000 900000\nElementType = MET_FLOAT\nElementDataFile = LOCAL\n1234"
    )
    (tmp_path / "huge.mha").write_text(meta)
    with open(tmp_path / "huge.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (2, 10**5, 10**5)})
    (tmp_path / "cut.nii.gz").write_bytes((tmp_path / "template.nii.gz").read_bytes()[:2000])
    (tmp_path / "empty.nii").touch()
    nibabel.Nifti1Image(np.full((64, 64), np.nan), np.eye(4)).to_filename(tmp_path / "nan.nii")
    nibabel.Nifti1Image(np.arange(512.0).reshape(8, 8, 8), np.eye(4)).to_filename(tmp_path / "volume.nii")
    for name, model in SETTINGS.items():
        (tmp_path / f"{name}.json").write_text(json.dumps({"model": {"registration_model": model}}))

    environment = os.environ | {"PYTHONPATH": str(Path(sepda.__file__).parents[1]), "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", SCRIPT, json.dumps(list(CASES))]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120)
    assert not done.stderr and not (tmp_path / "out").exists()
    ends = zip(CASES.values(), map(json.loads, done.stdout.splitlines()), strict=True)
    assert not [end for cause, end in ends if cause not in str(end) or "\n" in end or not end.startswith("sepda: ")]
