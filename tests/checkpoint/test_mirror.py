"""CHECKPOINT.MIRROR, on a folder behind a file system that can fail."""

import json
import logging
import os
import shutil
import signal
import threading
import time
from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from ranks import on_ranks, run_ranks, statuses
from support import (
    Crash,
    assert_identical,
    checkpoints,
    contents,
    crash_at,
    hook,
    lines,
    load,
    make_data,
    make_net,
    saved_iterations,
    train,
    write,
)

import hookreg
from hookreg.checkpoint import mirror
from hookreg.checkpoint.mirror_store import Index, MirrorStore

MIRROR = "CHECKPOINT.MIRROR=flaky://mirror"
OFTEN = "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=2", "CHECKPOINT.BEST_METRIC=loss"
SHORT = "train", "OPTIMIZER.max_iterations=2"


class Flaky(LocalFileSystem):
    """Calls `before_write` ahead of each change. A write that it fails leaves half a file."""

    protocol = "flaky"

    @staticmethod
    def before_write():
        pass

    @classmethod
    def _strip_protocol(cls, path):
        return LocalFileSystem._strip_protocol(path.removeprefix("flaky://").rpartition("@")[2])

    def put_file(self, source, path):
        self.pipe_file(path, Path(source).read_bytes())

    def pipe_file(self, path, value):
        Path(path).write_bytes(value[: len(value) // 2])
        self.before_write()
        Path(path).write_bytes(value)

    def mv(self, source, path):
        self.before_write()
        super().mv(source, path)

    def rm_file(self, path):
        self.before_write()
        super().rm_file(path)


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    fsspec.register_implementation("flaky", Flaky, clobber=True)
    monkeypatch.setattr(mirror, "POLL_SECONDS", 0.01)
    monkeypatch.setattr(mirror, "RETRY_SECONDS", 0.01)


@pytest.fixture
def before_write(monkeypatch):
    return lambda call: monkeypatch.setattr(Flaky, "before_write", staticmethod(call))


def run(*overrides, folder="run", hooks=()):
    return train(*OFTEN, *overrides, folder=folder, hooks=hooks, test_data=make_data(8))


def files(folder):
    found = {str(path.relative_to(folder)): x for path, x in contents(folder).items()}
    own = ".lock", "mirror.json"
    return {name: x for name, x in found.items() if name not in own and "superseded" not in name}


def wait_until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def at(iteration, action):
    return hook("at", on_forward=lambda t: t.train and t.iteration == iteration and action(t))


def assert_same_run(folder, whole="whole"):
    first, second = (load(checkpoints(x)[-1]) for x in (folder, whole))
    assert_identical(first["model"], second["model"])
    assert_identical(first["optimizer"]["state"], second["optimizer"]["state"])
    assert_identical(*(load(Path(x, "best.pt"))["model"] for x in (folder, whole)))
    assert lines(f"{folder}/metrics.jsonl") == lines(f"{whole}/metrics.jsonl")
    assert saved_iterations(folder) == saved_iterations(whole)


@pytest.mark.parametrize(("size", "how"), [(1, ()), (2, ()), (2, ("FSDP=full",))])
@pytest.mark.slow
def test_a_killed_run_goes_on_from_its_mirror_on_an_empty_disk(size, how):
    def kill(_):
        wait_until(lambda: any(x.stem.endswith("4") for x in checkpoints("mirror")))
        os.kill(os.getpid(), signal.SIGKILL)

    keys = *how, "OPTIMIZER.max_iterations=10", "TEST_EVERY_NUM_ITERS=3"
    killed = run_ranks(size, lambda _: run(*keys, MIRROR, hooks=[at(5, kill)]))
    assert statuses(killed) == [-9] * size
    shutil.rmtree("run")

    def resume(_):
        run(*keys, MIRROR)
        run(*keys, folder="whole")

    on_ranks(2, resume) if size > 1 else resume(0)
    assert_same_run("run")
    assert [x["iteration"] for x in json.loads(Path("run/run.json").read_text())] == [0, 4]
    assert Path("run/log.txt").read_text().count("Run folder") == 2
    assert files("mirror") == files("run")
    assert [x.name for x in checkpoints("mirror")] == [x.name for x in checkpoints("run")]


@pytest.mark.parametrize(
    ("keys", "hooks", "error", "status"),
    [
        ((), [at(3, lambda _: signal.raise_signal(signal.SIGTERM))], SystemExit, "interrupted"),
        ((), [crash_at(3)], Crash, "crashed"),
        (("OPTIMIZER.max_minutes=1e-9",), [], None, "interrupted"),
    ],
)
def test_the_end_of_a_launch_reaches_the_mirror(monkeypatch, keys, hooks, error, status):
    monkeypatch.setattr(mirror, "POLL_SECONDS", 1000)
    if error:
        with pytest.raises(error):
            run(MIRROR, *keys, hooks=hooks)
    else:
        run(MIRROR, *keys)
    assert json.loads(Path("mirror/outcome.json").read_text())["status"] == status
    assert checkpoints("mirror") and files("mirror") == files("run")


def test_an_update_that_is_cut_off_anywhere_leaves_one_whole_state(before_write):
    old = {"checkpoints/step_000000001/state.pt": "a1", "best.pt/state.pt": "a2", "log.txt": "a3"}
    new = {"checkpoints/step_000000002.pt": "b1", "best.pt": "b2", "log.txt": "b3"}
    store, seen = MirrorStore("flaky://mirror"), []

    def update(state):
        for number, text in enumerate(state.values()):
            write(f"uploads/{number}", text)
        dropped = [*(store.read_index().files.keys() - state.keys())]
        store.update(Index(files=state, uploaded=[*state], dropped=dropped), Path("uploads"))

    def downloaded():
        store.download(store.read_index(), folder := Path(f"copy{len(seen)}"))
        return {name: x.decode() for name, x in files(folder).items()}

    for allowed in range(10):
        before_write(lambda: None)
        update(old)
        assert {name: x.decode() for name, x in files("mirror").items()} == old
        before_write(iter(range(allowed)).__next__)
        with pytest.raises(StopIteration):
            update(new)
        seen.append(downloaded())
    assert seen == [old] * 4 + [new] * 6


def test_a_failing_store_gives_one_warning_and_is_tried_again(before_write, capsys):
    attempts = []

    def fail():
        attempts.append(1)
        raise ConnectionError("down")

    def repair(_):
        wait_until(lambda: len(attempts) > 2)
        before_write(lambda: None)
        wait_until(lambda: "up to date again" in Path("run/log.txt").read_text())

    before_write(fail)
    assert run(MIRROR, hooks=[at(7, repair)]).iteration == 12
    assert capsys.readouterr().err.count("ConnectionError: down") == 1
    assert files("mirror") == files("run")


def test_a_store_that_hangs_holds_the_end_up_for_a_limited_time(monkeypatch, before_write, caplog):
    monkeypatch.setattr(mirror, "WAIT_SECONDS", 0.05)
    before_write((released := threading.Event()).wait)
    assert run(MIRROR).iteration == 12
    assert "lacks the end of this launch" in caplog.text
    released.set()
    wait_until(lambda: all(x.name != "hookreg-mirror" for x in threading.enumerate()))


def test_a_rollback_is_mirrored_and_counts_as_ahead():
    def go_back(task):
        if task.iteration == 9 and not task.rollbacks:
            wait_until(lambda: Path("mirror/checkpoints/step_000000008.pt").exists())
            shutil.copytree("run", "stale", ignore=shutil.ignore_patterns(".*"))
            details = {"first_bad_iteration": 6}
            task.report(hookreg.Incident("spike", "Go back.", "rollback", details=details))

    stop = hook("stop", on_phase_start=lambda task: task.rollbacks and task.stop())
    run(MIRROR, hooks=[hook("back", on_backward=go_back), stop])
    assert saved_iterations("mirror")[-1] == 6 and saved_iterations("stale")[-1] == 8
    assert run(MIRROR, folder="stale").rollbacks == 1
    assert Path("stale/checkpoints/step_000000008.pt.superseded").exists()
    run()
    assert_same_run("stale", "run")


def test_a_folder_that_is_ahead_of_its_mirror_is_kept():
    run(MIRROR, "OPTIMIZER.max_iterations=2")
    run("OPTIMIZER.max_iterations=8")
    run(MIRROR, "OPTIMIZER.max_iterations=8")
    assert files("mirror") == files("run") and saved_iterations()[-1] == 8
    assert "Copying the run" not in Path("run/log.txt").read_text()


def test_what_was_downloaded_is_not_uploaded_again():
    run(MIRROR)
    before = [path.stat().st_ino for path in checkpoints("mirror")]
    run(MIRROR, folder="other")
    assert [path.stat().st_ino for path in checkpoints("mirror")] == before


def test_another_run_and_a_refused_launch_leave_the_mirror_alone():
    run(MIRROR)
    run(folder="other")
    before = contents("mirror"), contents("other")
    with pytest.raises(hookreg.ConfigError, match="holds another run"):
        run(MIRROR, folder="other")
    with pytest.raises(hookreg.ConfigError, match="SEED_VALUE"):
        run(MIRROR, "SEED_VALUE=7", folder="empty")
    assert (contents("mirror"), contents("other")) == before


def test_a_launch_whose_mirror_was_taken_over_leaves_it_alone(monkeypatch, caplog):
    monkeypatch.setattr(mirror, "POLL_SECONDS", 1000)
    run(MIRROR, hooks=[at(3, lambda _: write("mirror/mirror.json", '{"writer": "other"}'))])
    assert "another launch has taken it over" in caplog.text and files("mirror") == {}


@pytest.mark.parametrize(
    ("path", "text", "cause"),
    [
        ("mirror/notes.txt", "mine", "other files, such as notes.txt"),
        ("mirror", "a file", "NotADirectoryError"),
        ("mirror/mirror.json", "{", "damaged"),
        ("mirror/mirror.json", '{"files": {"log.txt": ""}}', "FileNotFoundError"),
        ("mirror/mirror.json", '{"files": {"media/../../out": ""}}', "no file of a run folder"),
    ],
)
def test_a_mirror_that_cannot_be_read_is_an_error(path, text, cause):
    write(path, text)
    with pytest.raises(hookreg.ConfigError, match=f"CHECKPOINT.MIRROR: .*{cause}"):
        run(MIRROR)
    assert files("run") == {} and Path(path).read_text() == text


@pytest.mark.slow
def test_all_ranks_hear_of_a_mirror_that_cannot_be_used():
    assert statuses(run_ranks(2, lambda _: run("CHECKPOINT.MIRROR=nowhere://x"))) == [2, 2]


def test_a_fork_does_not_write_to_its_sources_mirror(command):
    assert command(*SHORT, MIRROR, "CHECKPOINT.DIR=run").status == 0
    before, longer = contents("mirror"), "OPTIMIZER.max_iterations=4"
    assert command("resume", "run", "--into", "fork", longer).status == 0
    refused = command("resume", "run", "--into", "second", longer, MIRROR)
    assert refused.status == 2 and "holds another run" in refused.err
    assert command("resume", "run", "--into", "second", longer, f"{MIRROR}2").status == 0
    assert command("test", "run").status == 0
    assert contents("mirror") == before and files("mirror2") == files("second")


def test_each_job_of_a_sweep_has_its_own_mirror(command):
    sweep = "train", "--multirun", SHORT[1], "OPTIMIZER.lr=0.1,0.2", MIRROR, "CHECKPOINT.DIR=run"
    assert command(*sweep).status == 0
    for length in (3, 4):
        assert command("resume", "run/1", f"OPTIMIZER.max_iterations={length}").status == 0
    assert sorted(path.name for path in Path("mirror").iterdir()) == ["0", "1"]
    assert all(files(f"mirror/{job}") == files(f"run/{job}") for job in "01")


def test_with_no_folder_a_run_resumes_and_its_password_stays_masked(command):
    url = "CHECKPOINT.MIRROR=flaky://me:hunter2hunter2@mirror"
    said = [command("train", f"OPTIMIZER.max_iterations={length}", url) for length in (2, 4)]
    assert [x.status for x in said] == [0, 0] and "at iteration 2" in said[1].out
    write("mirror/mirror.json", "{")
    said.append(command(*SHORT, url))
    assert "flaky://me:***@mirror cannot be used" in said[2].err
    assert "hunter2" not in str(said) and not any(b"hunter2" in x for x in contents(".").values())


def test_a_url_as_the_folder_points_to_the_mirror(command):
    assert "CHECKPOINT.MIRROR" in command(*SHORT, "CHECKPOINT.DIR=s3://bucket/run").err
    assert "MIRROR is empty" in command(*SHORT, "CHECKPOINT.MIRROR=''").err


def test_another_loop_says_that_the_key_has_no_effect(capsys):
    model = make_net()
    with hookreg.attach(model, torch.optim.SGD(model.parameters()), [MIRROR]):
        assert "CHECKPOINT.MIRROR: no effect" in capsys.readouterr().err


def test_a_script_that_has_turned_logging_off_is_mirrored_too(request):
    logging.disable(logging.INFO)
    request.addfinalizer(lambda: logging.disable(logging.NOTSET))
    train(MIRROR)
    assert saved_iterations("mirror") == saved_iterations() == [6, 12]
