"""CHECKPOINT.MIRROR on a real S3 server, SeaweedFS, on loopback."""

import json
import os
import shutil
import signal
import subprocess
import time
import uuid
from pathlib import Path

import pytest
import s3fs
from ranks import free_port
from support import ROOT, assert_identical, checkpoints, finish, lines, load, start

KEY, SECRET = "tester", "only-for-this-test"
PORTS = [f"{x}.port{y}" for x in ("master", "volume", "filer", "s3") for y in ("", ".grpc")]
RUN = "OPTIMIZER.max_iterations=12", "CHECKPOINT.CHECKPOINT_ITER_FREQUENCY=2"
HOLD = """
import time, hookreg
class Hold(hookreg.Hook):
    def on_forward(self, task):
        while task.iteration == 5 and (task.checkpoint_folder.parent / "hold").exists():
            time.sleep(0.1)
"""


def wait_until(condition, process):
    deadline = time.monotonic() + 120
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.2)


def succeeds(call):
    try:
        call()
    except Exception:
        return False
    return True


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """A client of a server that has the bucket `runs`."""
    folder, ports = tmp_path_factory.mktemp("s3"), {name: free_port() for name in PORTS}
    keys = [{"accessKey": KEY, "secretKey": SECRET}]
    user = {"name": KEY, "credentials": keys, "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {
        **dict.fromkeys(("ip", "ip.bind", "s3.ip.bind"), "127.0.0.1"),
        "dir": folder,
        "s3": "true",
        "s3.config": "users.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 64,
        "volume.max": 64,
        **{f"{x}.localSocket": f"{x}.sock" for x in ("filer", "s3")},
    }
    command = [ROOT / ".servers/bin/weed", "server", *(f"-{k}={x}" for k, x in options.items())]
    with (folder / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        client = s3fs.S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=f"http://127.0.0.1:{ports['s3.port']}",
            client_kwargs={"region_name": "us-east-1"},
            use_listings_cache=False,
        )
        wait_until(lambda: succeeds(lambda: client.makedirs("runs", exist_ok=True)), server)
        wait_until(lambda: succeeds(lambda: client.pipe_file("runs/ready", b"yes")), server)
        yield client
    finally:
        server.kill()
        server.wait()
        for name, port in ports.items():  # it has no option for the place of these
            Path(f"/tmp/seaweedfs-{name.split('.')[0]}-grpc-{port}.sock").unlink(missing_ok=True)


@pytest.fixture(autouse=True, scope="module")
def no_metadata_service():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        yield


def launch(s3, *overrides, **variables):
    env = {
        "AWS_ENDPOINT_URL": s3.endpoint_url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_MAX_ATTEMPTS": "1",
    }
    return start("-m", "hookreg", "train", *RUN, *overrides, env=env | variables)


@pytest.mark.parametrize("how", [(), ("DISTRIBUTED.NUM_PROC_PER_NODE=2", "FSDP=full")])
def test_a_run_goes_on_from_s3_after_its_machine_is_lost(s3, how):
    Path("hold.py").write_text(HOLD)
    root = f"runs/{uuid.uuid4().hex}/job[0]"
    keys = *how, "CHECKPOINT.BEST_METRIC=loss", "+HOOKS.hold={_target_:hold.Hold}"
    mirrored = *keys, f"CHECKPOINT.MIRROR='s3://{root}'", "CHECKPOINT.DIR=run"
    assert finish(launch(s3, *keys, "CHECKPOINT.DIR=whole")).status == 0

    Path("hold").touch()
    process = launch(s3, *mirrored)
    try:
        wait_until(lambda: any("step_000000004" in x for x in s3.find(root)), process)
    finally:
        ranks = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
        for pid in (process.pid, *map(int, ranks)):
            os.kill(pid, signal.SIGKILL)
    finish(process)
    Path("hold").unlink()
    shutil.rmtree("run")

    resumed = finish(launch(s3, *mirrored))
    assert resumed.status == 0 and "at iteration 4" in resumed.out, resumed
    assert "mirror" not in resumed.err
    assert_identical(*(load(checkpoints(x)[-1])["model"] for x in ("run", "whole")))
    assert lines("run/metrics.jsonl") == lines("whole/metrics.jsonl")
    stored = {x.removeprefix(f"{root}/"): s3.cat_file(x) for x in s3.find(root)}
    assert json.loads(stored.pop("mirror.json"))["files"].keys() == stored.keys()
    assert all(Path("run", name).read_bytes() == content for name, content in stored.items())
    assert {"outcome.json", "summary.json", "config.yaml", "log.txt"} <= stored.keys()
    assert not any("step_000000004" in name for name in stored)


@pytest.mark.parametrize(
    ("bucket", "variables", "cause"),
    [
        ("absent", {}, "there is no bucket absent"),
        ("runs", {"AWS_SECRET_ACCESS_KEY": "another-secret"}, "PermissionError"),
        ("runs", {"AWS_ENDPOINT_URL": "http://127.0.0.1:{port}"}, "Could not connect"),
    ],
)
def test_a_store_that_cannot_be_read_is_no_fresh_start(s3, bucket, variables, cause):
    variables = {name: x.format(port=free_port()) for name, x in variables.items()}
    keys = f"CHECKPOINT.MIRROR=s3://{bucket}/run", "CHECKPOINT.DIR=run"
    outcome = finish(launch(s3, *keys, **variables))
    assert outcome.status == 2 and cause in outcome.err, outcome
    assert not checkpoints() and not s3.exists("absent")
