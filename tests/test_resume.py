"""Runs that are cut off, and then finished with --resume."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import mermaid_sepda as sepda
from mermaid_sepda.cli import simulate as simulate_command
from mermaid_sepda.estimation import batch
from mermaid_sepda.report import durable
from mermaid_sepda.report.folder import ResultFolder
from tests.cli_cases import contents, furnish, sepda_command

SIMULATE = ["simulate", "template.nii.gz", "--noise", "noise.json", "--labels", "labels.nii.gz", "--count", "12"]
ESTIMATE = ["estimate", "template.nii.gz", "drawn/images", "--noise", "noise.json"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = furnish(tmp_path_factory.mktemp("resume"), 16)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(home)
        patch.setattr(simulate_command, "CHECKPOINT_SECONDS", 0)
        sepda_command(*SIMULATE, "--out", "simulate")
        sepda_command(*ESTIMATE, "--out", "estimate")
        yield home


def watch(monkeypatch, owner, name, fail_at=None, error=KeyboardInterrupt):
    """Counts the calls of a function, and makes one of them fail."""
    calls, function = [], getattr(owner, name)

    def watched(*args, **keywords):
        calls.append(args)
        if len(calls) == fail_at:
            raise error
        return function(*args, **keywords)

    monkeypatch.setattr(owner, name, watched)
    return calls


def test_a_fit_goes_on_from_its_last_batch(home, tmp_path, monkeypatch):
    calls = watch(monkeypatch, batch, "solve", fail_at=4)
    assert "--resume" in sepda_command(*ESTIMATE, "--out", tmp_path)
    assert [entry.name for entry in tmp_path.iterdir()] == [".unfinished"]
    kept = {file: file.stat().st_mtime_ns for file in tmp_path.rglob("*.npz")}
    assert len(kept) == 3
    with pytest.raises(sepda.InputError, match="Add --resume"):
        sepda_command(*ESTIMATE, "--out", tmp_path)
    with pytest.raises(sepda.InputError, match="Repeat its options"):
        sepda_command(*ESTIMATE, "--align", "centre", "--out", tmp_path, "--resume")

    sepda_command(*ESTIMATE, "--out", tmp_path, "--resume")
    assert contents(tmp_path) == contents(home / "estimate")
    resumed = len(calls) - 4
    sepda_command(*ESTIMATE, "--out", tmp_path, "--overwrite")
    assert len(calls) - 4 - resumed == resumed + 3


def test_a_finished_run_stands_only_while_its_inputs_do(home, tmp_path):
    noise = Path(shutil.copy("noise.json", tmp_path))
    command = ["simulate", "template.nii.gz", "--noise", noise, "--count", 1, "--out", tmp_path / "out", "--resume"]
    sepda_command(*command)
    old = contents(tmp_path / "out")
    noise.touch()
    assert "has finished" in sepda_command(*command)
    noise.write_text(noise.read_text().replace("0.016", "0.017"))
    with pytest.raises(sepda.InputError, match="input files have changed"):
        sepda_command(*command)
    assert contents(tmp_path / "out") == old
    assert "has finished" not in sepda_command(*command, "--overwrite") and contents(tmp_path / "out") != old


def test_a_finished_fit_notices_a_new_subject(home, tmp_path):
    added = shutil.copyfile("template.nii.gz", "drawn/images/late.nii.gz")
    try:
        with pytest.raises(sepda.InputError, match="input files have changed"):
            sepda_command(*ESTIMATE, "--out", "estimate", "--resume")
    finally:
        os.remove(added)
    assert "has finished" in sepda_command(*ESTIMATE, "--out", "estimate", "--resume")


def test_files_are_on_the_disk_before_anything_counts_on_them(home, tmp_path, monkeypatch):
    synced, moved, sync, move = set(), [], os.fsync, Path.replace

    def checked(file, to):
        waiting = tmp_path.glob(".unfinished/files/*/*") if to.suffix == ".npz" else []
        assert {path.stat().st_ino for path in (file, *waiting)} <= synced
        moved.append(to.name)
        return move(file, to)

    monkeypatch.setattr(os, "fsync", lambda descriptor: (synced.add(os.fstat(descriptor).st_ino), sync(descriptor)))
    monkeypatch.setattr(Path, "replace", checked)
    sepda_command(*SIMULATE[:-1], 2, "--out", tmp_path)
    assert {"sums.npz", "sample_0001.nii.gz"} < set(moved) and moved[-1] == "result.json"


def test_work_on_other_inputs_is_not_resumed(home, tmp_path, monkeypatch):
    scans = shutil.copytree(home / "drawn/images", tmp_path / "scans")
    command = ["estimate", "template.nii.gz", scans, "--noise", "noise.json", "--out", tmp_path / "out"]
    watch(monkeypatch, batch, "solve", fail_at=2)
    sepda_command(*command)
    shutil.copyfile(scans / "sample_0003.nii.gz", scans / "sample_0009.nii.gz")
    with pytest.raises(sepda.InputError, match="input files have changed"):
        sepda_command(*command, "--resume")
    assert list(tmp_path.rglob("*.npz"))


def test_sampling_goes_on_after_a_full_disk_and_spares_the_old_result(home, tmp_path, monkeypatch):
    sepda_command(*SIMULATE[:-1], 14, "--out", tmp_path)
    old = contents(tmp_path)
    calls = watch(monkeypatch, simulate_command, "write_image", 12, OSError(errno.ENOSPC, "No space left on device"))
    with pytest.raises(OSError, match="--resume"):
        sepda_command(*SIMULATE, "--out", tmp_path, "--overwrite")
    assert old.items() <= contents(tmp_path).items()
    sepda_command(*SIMULATE, "--out", tmp_path, "--resume")
    assert contents(tmp_path) == contents(home / "simulate") and len(calls) == 12 + 2 * 7
    assert "has finished" in sepda_command(*SIMULATE, "--out", tmp_path, "--resume") and len(calls) == 26


def test_a_run_cut_off_while_its_files_move_in_has_no_record_until_resumed(home, tmp_path, monkeypatch):
    move = Path.replace

    def failing(file, to):
        if to == tmp_path / "labels/sample_0002.nii.gz":
            raise KeyboardInterrupt
        return move(file, to)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", failing)
        sepda_command(*SIMULATE, "--out", tmp_path)
    with pytest.raises(sepda.InputError, match="no finished results"):
        sepda.load_result(tmp_path)
    sepda_command(*SIMULATE, "--out", tmp_path, "--resume")
    assert contents(tmp_path) == contents(home / "simulate")


def test_a_killed_process_is_resumed(home, tmp_path):
    command = [sys.executable, "-m", "mermaid_sepda", *ESTIMATE, "--out", tmp_path]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(Path(sepda.__file__).parents[1])}) as process:
        while process.poll() is None and not any(tmp_path.glob(".unfinished/progress/*/*.npz")):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "result.json").exists()
    sepda_command(*ESTIMATE, "--out", tmp_path, "--resume")
    assert contents(tmp_path) == contents(home / "estimate")


@pytest.mark.parametrize("refusal", [None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_two_runs_cannot_share_a_folder_with_or_without_flock(home, tmp_path, monkeypatch, refusal):
    def flock(*_):
        raise OSError(refusal, os.strerror(refusal))

    if refusal:
        monkeypatch.setattr("fcntl.flock", flock)
        monkeypatch.setattr(durable, "LEASE_SECONDS", 0.5)
    with ResultFolder(tmp_path, "simulate") as folder:
        folder.file("image").write_text("mine")
        with pytest.raises(sepda.InputError, match="Another run"):
            sepda_command(*SIMULATE, "--out", tmp_path, "--overwrite")
        assert folder.file("image").exists()
