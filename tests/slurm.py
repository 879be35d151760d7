"""The example's batch script on a real SLURM of one node, on loopback. Needs root and slurm-wlm."""

import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from ranks import free_port
from support import ROOT, assert_identical, checkpoints, load

SLOW = """
import os, time, hookreg

class Slow(hookreg.Hook):
    def on_step(self, task):
        time.sleep(0.5 * ("SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ))
"""
ARGUMENTS = ["OPTIMIZER.num_epochs=8", "+HOOKS.slow._target_=slow.Slow", *sys.argv[1:]]


def configure(folder):
    host = socket.gethostname().partition(".")[0]
    settings = f"""
        ClusterName=test
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={free_port()}
        SlurmdPort={free_port()}
        CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
        SlurmUser=root
        AuthInfo=socket={folder}/munge.socket,cred_expire=10
        StateSaveLocation={folder}
        SlurmdSpoolDir={folder}
        SlurmctldPidFile={folder}/controller.pid
        SlurmdPidFile={folder}/node.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        MpiDefault=none
        SlurmdParameters=config_overrides
        NodeName={host} NodeAddr=127.0.0.1 CPUs=2
        PartitionName=all Nodes={host} Default=YES
    """
    (folder / "slurm.conf").write_text("\n".join(line.strip() for line in settings.splitlines()))
    (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "slow.py").write_text(SLOW)
    os.environ["SLURM_CONF"] = str(folder / "slurm.conf")
    os.environ["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def main():
    if not shutil.which("slurmctld"):
        sys.exit("This needs SLURM: apt-get install slurm-wlm")
    with ExitStack() as stack:
        os.chdir(folder := Path(stack.enter_context(tempfile.TemporaryDirectory())))
        configure(folder)
        files = {"socket": "socket", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        munge = ["munged", "-F", "-f", *(f"--{x}={folder}/munge.{y}" for x, y in files.items())]
        for command in (munge, ["slurmctld", "-D"], ["slurmd", "-D"]):
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            time.sleep(2)
        script = ROOT / "examples/slurm/train.sbatch"
        submit = ["sbatch", "--wait", "--time=2", "--signal=USR1@60", script, *ARGUMENTS]
        subprocess.run(submit, check=True, timeout=400)
        subprocess.run(
            ["hookreg", "train", *ARGUMENTS, "CHECKPOINT.DIR=whole"],
            check=True,
            capture_output=True,
        )
        log = Path("runs/1/log.txt").read_text()
        assert "Stopped by SIGUSR1" in log and "Resuming" in log, log
        assert_identical(*(load(checkpoints(x)[-1])["model"] for x in ("runs/1", "whole")))
    print("The job met its time limit, was requeued, and ended as a run that was left alone.")


if __name__ == "__main__":
    main()
