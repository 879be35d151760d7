"""The hook against a real MLflow server on loopback."""

import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import torch
from detector_cases import Job
from every_host import RUN
from faults import marked_data
from ranks import free_port, on_ranks
from support import Crash, assert_identical, crash_at, hook, lines, make_data, python, train, write

import hookreg

pytestmark = pytest.mark.filterwarnings("ignore")
ON = "HOOKS=[mlflow]", "LOG_FREQUENCY=2"
NO_TELEMETRY = {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "1"}


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    def is_up():
        assert process.poll() is None
        with suppress(OSError), urllib.request.urlopen(f"{process.uri}/health", timeout=5):
            return True

    folder, port = tmp_path_factory.mktemp("mlflow"), free_port()
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/runs.db"]
    env = os.environ | NO_TELEMETRY | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(command, cwd=folder, env=env, start_new_session=True) as process:
        process.uri = f"http://127.0.0.1:{port}"
        try:
            wait_until(is_up)
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)


class Experiment:
    """Reads what the server has of one test's runs."""

    def __init__(self, uri, name):
        from mlflow import MlflowClient

        self.client, self.name = MlflowClient(uri), name

    def runs(self):
        found = self.client.get_experiment_by_name(self.name)
        return self.client.search_runs([found.experiment_id])[::-1] if found else []

    def curve(self, run, key):
        history = self.client.get_metric_history(run.info.run_id, key)
        return [(x.step, x.value) for x in sorted(history, key=lambda x: (x.timestamp, x.step))]

    def files(self, run, folder):
        return [x.path for x in self.client.list_artifacts(run.info.run_id, folder)]


@pytest.fixture
def tracked(server, monkeypatch, tmp_path):
    ours = {"MLFLOW_TRACKING_URI": server.uri, "MLFLOW_EXPERIMENT_NAME": tmp_path.name}
    for name, value in (NO_TELEMETRY | ours).items():
        monkeypatch.setenv(name, value)
    return Experiment(server.uri, tmp_path.name)


def logged(name, file="run/steps.jsonl"):
    return [(line["iteration"], line[name]) for line in lines(file)]


def command(*arguments):
    return python("-m", "hookreg", *arguments)


def killed_at(iteration, *options):
    kill = f"+HOOKS.kill={{_target_:killing.KillOnce,iteration:{iteration}}}"
    return "train", *ON, "OPTIMIZER.max_iterations=8", "CHECKPOINT.DIR=run", kill, *options


def test_the_server_gets_the_config_numbers_media_incidents_and_status(tracked, monkeypatch):
    def log(task):
        task.log_image("my/inputs?", torch.rand(3, 4, 4, generator=torch.Generator()))
        task.log_text("../story", "once")

    def odd(task):
        task.log(**{"top@1": 1, "top#1": 2, "/a//../b.": 3, "x" * 300: 4, "note": "text"})
        task.log(nan=math.nan, inf=math.inf)

    monkeypatch.setenv("PLACE", "hunter2")
    options = "HOOKS.NAN.ACTION=skip", "+USER.api_key=hunter2", "+USER.place=${oc.env:PLACE}"
    own = "HOOKS.mlflow.experiment=chosen", "HOOKS.mlflow.run_name=mine"
    parts = {"train_data": marked_data(5, value=math.nan), "test_data": make_data()}
    task = train(*ON, *options, *own, hooks=[hook(on_start=log, on_end=odd)], **parts)
    state = random.getstate(), torch.get_rng_state().tolist()
    assert_identical(task.base_model, train(*options, folder="plain", **parts).base_model)
    assert state == (random.getstate(), torch.get_rng_state().tolist())

    tracked.name = "chosen"
    [run] = tracked.runs()
    assert (run.info.status, run.info.run_name) == ("FINISHED", "mine")
    assert run.data.params["OPTIMIZER.num_epochs"] == "2" and "USER.api_key" in run.data.params
    assert "hunter2" not in json.dumps(run.to_dictionary())
    steps, tests = lines("run/steps.jsonl")[:-1], lines("run/metrics.jsonl")[1::2]
    assert tracked.curve(run, "step/lr") == [(x["iteration"], x["lr"]) for x in steps]
    assert tracked.curve(run, "test/top1") == [(x["iteration"], x["top1"]) for x in tests]
    metrics = run.data.metrics
    assert sorted(x for name, x in metrics.items() if name.startswith("step/top_1")) == [1, 2]
    assert (metrics["step/_/a/_/_/b."], metrics["step/" + "x" * 195]) == (3, 4)
    assert math.isnan(metrics["step/nan"]) and metrics["step/inf"] > 1e308
    assert metrics["incidents/count"] == 2 and "nonfinite_input" in run.data.tags["last_incident"]
    assert any(x.endswith(".png") and "inputs" in x for x in tracked.files(run, "images"))
    [text] = tracked.files(run, "text/_/story")
    assert Path(tracked.client.download_artifacts(run.info.run_id, text, ".")).read_text() == "once"
    assert "MLflow" not in Path("run/log.txt").read_text()


def test_a_killed_run_is_continued_with_a_new_setting_and_a_fork_or_a_test_is_not(tracked):
    assert command(*killed_at(5, "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=4")).status == -9
    wait_until(lambda: [run.info.status for run in tracked.runs()] == ["KILLED"])
    resumed = command("resume", "run", "OPTIMIZER.max_iterations=10")
    assert resumed.status == 0 and "MLflow" not in resumed.out + resumed.err, resumed
    fork = command("resume", "run", "--into", "fork", "OPTIMIZER.max_iterations=12")
    assert fork.status == 0 and command("test", "run").status == 0, fork
    run, fork, test = tracked.runs()
    assert {x.info.status for x in (run, fork, test)} == {"FINISHED"}
    assert tracked.curve(run, "step/loss") == logged("loss")
    key = "OPTIMIZER.max_iterations"
    assert (run.data.params[key], run.data.tags[f"changed.{key}"]) == ("8", "10")
    assert fork.data.params[key] == "12"
    assert tracked.curve(fork, "step/loss") == logged("loss", "fork/steps.jsonl")[-1:]
    assert {name.split("/")[0] for name in test.data.metrics} == {"test"}


def test_a_run_that_is_killed_before_its_first_checkpoint_is_continued(tracked):
    assert command(*killed_at(3)).status == -9 and not list(Path("run").glob("checkpoints/*.pt"))
    wait_until(lambda: [run.info.status for run in tracked.runs()] == ["KILLED"])
    assert command(*killed_at(3)).status == 0
    [run] = tracked.runs()
    assert run.info.status == "FINISHED"
    assert tracked.curve(run, "step/loss")[1:] == logged("loss")


@pytest.mark.parametrize("host", ["attach", "Lightning", "Trainer"])
def test_every_host_gives_its_lines(tracked, host):
    RUN[host](Job(epochs=1), (*ON, "CHECKPOINT.DIR=run"))
    [run] = tracked.runs()
    assert run.info.status == "FINISHED" and tracked.curve(run, "step/loss") == logged("loss")
    assert tracked.curve(run, "train/loss") == logged("loss", "run/metrics.jsonl")


def test_a_watched_script_is_tracked(tracked):
    script = """
        import torch
        optimizer = torch.optim.SGD((net := torch.nn.Linear(4, 1)).parameters(), 0.01)
        for _ in range(6):
            optimizer.zero_grad()
            net(torch.randn(8, 4)).square().mean().backward()
            optimizer.step()
    """
    write("script.py", script)
    watched = command("watch", *ON, "CHECKPOINT.DIR=run", "--", sys.executable, "script.py")
    assert watched.status == 0 and "MLflow" not in watched.err, watched
    [run] = tracked.runs()
    assert run.info.status == "FINISHED" and tracked.curve(run, "step/loss") == logged("loss")


def test_without_the_package_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(hookreg.ConfigError, match="pip install mlflow-skinny"):
        train(*ON)


def test_two_ranks_make_one_run(tracked):
    on_ranks(2, lambda _: train(*ON).iteration)
    [run] = tracked.runs()
    assert run.info.status == "FINISHED" and tracked.curve(run, "step/loss") == logged("loss")


def test_a_crash_fails_the_run_and_leaves_the_scripts_own_run_alone(tracked):
    import mlflow

    with mlflow.start_run() as own:
        before = dict(os.environ)
        with pytest.raises(Crash):
            train(*ON, hooks=[crash_at(3)])
        assert mlflow.active_run() is own and os.environ == before
        theirs, ours = tracked.runs()
    assert (theirs.info.status, theirs.data.metrics, ours.info.status) == ("RUNNING", {}, "FAILED")


def has_warned():
    return "MLflow: The tracking server cannot be used" in Path("run/log.txt").read_text()


def test_a_server_that_is_down_costs_a_warning_and_no_random_number(tracked):
    down = f"HOOKS.mlflow.tracking_uri=http://me:hunter2@127.0.0.1:{free_port()}"
    began = time.monotonic()
    train(*ON, down, hooks=[hook(on_phase_end=lambda _: wait_until(has_warned))])
    state = random.getstate()
    assert time.monotonic() - began < 28 and tracked.runs() == []
    train(folder="plain")
    log = Path("run/log.txt").read_text()
    assert state == random.getstate() and log.count("cannot be used") == 1
    assert "Not all was sent" in log and "hunter2" not in log


def test_a_server_that_hangs_from_the_start_delays_the_end_by_wait_seconds_at_most(tracked):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        uri = f"HOOKS.mlflow.tracking_uri=http://127.0.0.1:{silent.getsockname()[1]}"
        times = []
        clock = hook(on_end=lambda _: times.append(time.monotonic()))
        assert train(*ON, uri, "HOOKS.mlflow.wait_seconds=6", hooks=[clock]).iteration == 12
    assert time.monotonic() - times[0] < 9 and "Not all was sent" in Path("run/log.txt").read_text()


@contextmanager
def frozen(server):
    os.killpg(server.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.killpg(server.pid, signal.SIGCONT)


def test_a_server_that_hangs_in_the_middle_gets_everything_later(tracked, server, monkeypatch):
    def outage(task):
        if task.iteration == 6:
            wait_until(lambda: any(run.data.metrics for run in tracked.runs()))
            with frozen(server):
                task.log_text("big", "x " * 500_000)  # more than a pipe holds
                wait_until(has_warned)

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3")
    train(*ON, hooks=[hook(on_step=outage)])
    [run] = tracked.runs()
    assert run.info.status == "FINISHED" and tracked.curve(run, "step/loss") == logged("loss")
    assert len(tracked.files(run, "text/big")) == 1
