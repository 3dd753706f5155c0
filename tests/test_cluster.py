"""A real Dask cluster on loopback, with two worker processes."""

import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch

import mermaid_sepda as sepda
from mermaid_sepda.cli import cluster as scheduler_option
from mermaid_sepda.parallel import in_order
from mermaid_sepda.plugin import image_io as io
from mermaid_sepda.report.checkpoints import Journal
from tests.cli_cases import NOISE, furnish, sepda_command
from tests.study_cases import people

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return furnish(tmp_path_factory.mktemp("cluster"), 40)


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **local) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def executed(client):
    return client.run(lambda dask_worker: dask_worker.state.executed_count)


def test_the_commands_give_the_same_results_on_a_cluster(home, client, tmp_path):
    template, noise = home / "template.nii.gz", ["--noise", home / "noise.json"]
    client.write_scheduler_file(str(tmp_path / "scheduler.json"))
    options = ["--count", 40, "--seed", 3, "--scheduler", tmp_path / "scheduler.json"]
    sepda_command("simulate", template, *noise, *options, "--out", tmp_path / "drawn")
    there, here = (np.array(list(io.Cohort([folder / "drawn/images"]))) for folder in (tmp_path, home))
    np.testing.assert_allclose(there, here, atol=1e-3)
    drawing = sum(executed(client).values())

    for name, where in (("here", []), ("there", ["--scheduler", client.scheduler.address])):
        sepda_command("estimate", template, home / "drawn/images", *noise, *where, "--out", tmp_path / name)
    assert 0 < drawing < sum(executed(client).values())
    there, here = (sepda.load_noise(tmp_path / name).amplitudes for name in ("there", "here"))
    assert there == pytest.approx(here, rel=1e-4)


def test_a_table_of_pairs_gives_the_same_results_on_a_cluster(home, client, tmp_path):
    lines = [f"template.nii.gz,drawn/images/sample_000{i}.nii.gz" for i in range(2)]
    (home / "pairs.csv").write_text("\n".join(["source,target", *lines]))
    before = sum(executed(client).values())
    for name, where in (("here", []), ("there", ["--scheduler", client.scheduler.address])):
        sepda_command("register", "--pairs", home / "pairs.csv", *where, "--out", tmp_path / name)
    assert sum(executed(client).values()) >= before + 2
    there, here = (sepda.load_result(tmp_path / name / "pairs/0002_template").map() for name in ("there", "here"))
    np.testing.assert_allclose(there, here, atol=1e-3)


class Killing:
    """A client whose task number `at` kills the worker that first takes it up."""

    def __init__(self, client, at, mark):
        self.client, self.left, self.mark = client, at, mark

    def submit(self, function, *args):
        self.left -= 1
        mark = self.mark

        def fatal(*args):
            if not mark.exists():
                mark.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args)

        return self.client.submit(function if self.left else fatal, *args)


def test_a_worker_killed_midway_changes_nothing(home, client, tmp_path):
    template, noise = io.read_image(home / "template.nii.gz").data, sepda.GaussianNoise(**NOISE)
    here = sepda.simulate(template, noise, count=400, seed=1)
    there = sepda.simulate(template, noise, count=400, seed=1, client=Killing(client, 3, tmp_path / "drawing"))
    np.testing.assert_allclose(there.maps, here.maps, atol=1e-6)
    np.testing.assert_allclose(there.images, here.images, atol=1e-3)

    clients = None, Killing(scheduler_option._Cluster(client), 3, tmp_path / "fitting")
    alone, shared = (sepda.estimate(template, here.images[:40], noise, client=client) for client in clients)
    assert shared.noise.amplitudes == pytest.approx(alone.noise.amplitudes, rel=1e-4)
    killed = {int((tmp_path / name).read_text()) for name in ("drawing", "fitting")}
    assert len(killed) == 2 and not killed & {os.getpid(), *client.run(os.getpid).values()}


def test_what_tasks_share_is_not_sent_with_each(client):
    sent = []

    class Shared:
        def __reduce__(self):
            sent.append(self)
            return int, (10,)

    def times_sent(tasks):
        cluster, shared = scheduler_option._Cluster(client), Shared()
        futures = [cluster.submit(max, shared, i) for i in range(tasks)]
        assert [future.result() for future in futures] == [max(10, i) for i in range(tasks)]
        return sent.count(shared)

    assert times_sent(20) == times_sent(2)


def test_the_command_ends_when_all_workers_have_died(monkeypatch):
    monkeypatch.setattr(scheduler_option, "DESERTED_SECONDS", 0.3)
    monkeypatch.setattr(scheduler_option, "POLL_SECONDS", 0.05)
    local = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0", "processes": False}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **local) as cluster,
        scheduler_option.connected(cluster.scheduler_address) as client,
    ):
        assert client.submit(time.sleep, 0.6).result() is None  # a slow task is no cause
        cluster.sync(cluster.workers[0].close)
        with pytest.raises(ConnectionError, match=r"All workers of .* have died"):
            client.submit(abs, -1).result()


def test_the_slurm_script_overrides_each_limit_on_threads_that_dask_sets():
    script = (Path(__file__).parents[1] / "docs/clusters.md").read_text()
    exports = "\n".join(re.findall("^export .*", script, re.MULTILINE))
    bare = {"SLURM_CPUS_PER_TASK": "5", "PATH": os.environ["PATH"]}
    found = subprocess.run(["sh", "-c", f"{exports}\nenv"], env=bare, capture_output=True, text=True).stdout.split()
    limits = [name for name in dask.config.get("distributed.nanny.pre-spawn-environ") if name.endswith("THREADS")]
    assert limits and {f"{name}=5" for name in limits} <= set(found)


def test_a_scheduler_that_is_not_there_is_named(home, tmp_path, monkeypatch):
    monkeypatch.setattr(scheduler_option, "CONNECT_SECONDS", 0.3)
    command = ["simulate", home / "template.nii.gz", "--noise", home / "noise.json", "--out", tmp_path / "out"]
    with socket.socket() as closed:  # ours, and not listening
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(sepda.InputError, match=r"--scheduler .* cannot be reached"):
            sepda_command(*command, "--scheduler", f"tcp://127.0.0.1:{closed.getsockname()[1]}")
    assert not (tmp_path / "out").exists()


def test_the_backlog_follows_the_cluster(tmp_path):
    class Wide:
        waiting = most = 0

        def nthreads(self):
            return dict.fromkeys(map(str, range(100)), 1)

        def submit(self, function, *args):
            self.waiting += 1
            self.most = max(self.most, self.waiting)
            return self

        def result(self):
            self.waiting -= 1
            return (torch.zeros(1),)

    cluster, like = Wide(), torch.zeros(1)
    list(in_order(abs, [(like,)] * 300, 300, like, Journal(tmp_path, like, cluster)))
    assert 200 <= cluster.most < 300


def test_learning_and_scoring_on_a_cluster_give_one_processs_result(client):
    images = people((32, 32), 12, 0)
    here, there = (sepda.estimate(None, images[:10], client=x) for x in (None, client))
    assert there.displacement_sd == pytest.approx(here.displacement_sd, abs=1e-3)
    assert here.score(images[10:], client=client).z_maps == pytest.approx(here.score(images[10:]).z_maps, abs=1e-2)
