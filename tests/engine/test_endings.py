"""Every way that a job is told to end saves it, and a lost terminal does not end it."""

import faulthandler
import os
import pty
import signal
import subprocess
from pathlib import Path

import pytest
from support import finish, hook, saved_iterations, start, train, wait_for, write

PAUSING = """
    import os, pathlib, signal, sys, time
    from support import hook, train

    def pause(task):
        print("a line of the user's") if task.iteration > 10 else None
        if task.iteration == 3:
            pathlib.Path("paused").touch()
            while not pathlib.Path("go").exists():
                time.sleep(0.01)

    if "nohup" in sys.argv:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
    train("OPTIMIZER.num_epochs=5", hooks=[hook(on_forward=pause)])
"""
INTERRUPTED = """
    import signal
    from support import hook, train
    ctrl_c = hook(on_forward=lambda task: task.iteration == 3 and signal.raise_signal(2))
"""


def sending(number):
    return hook(on_forward=lambda task: task.iteration == 3 and signal.raise_signal(number))


@pytest.mark.parametrize("name", ["SIGHUP", "SIGXCPU", "SIGUSR1", "SIGUSR2"])
def test_a_signal_that_would_kill_the_job_saves_it(name):
    number = getattr(signal, name)
    before = signal.signal(number, signal.SIG_DFL)
    with pytest.raises(SystemExit) as exit_:
        train(hooks=[sending(number)])
    assert exit_.value.code == 128 + number and saved_iterations() == [4]
    assert signal.signal(number, before) is signal.SIG_DFL


def test_a_signal_that_the_program_handles_itself_stays_its_own():
    with Path("stacks").open("w") as file:
        faulthandler.register(signal.SIGUSR1, file)
        try:
            assert train(hooks=[sending(signal.SIGUSR1)]).iteration == 12
        finally:
            faulthandler.unregister(signal.SIGUSR1)
    assert "most recent call first" in Path("stacks").read_text()


@pytest.mark.parametrize(("mode", "status", "saved"), [("nohup", 0, 30), ("plain", 129, 4)])
def test_the_terminal_is_closed(mode, status, saved):
    ours, theirs = pty.openpty()
    write("script.py", PAUSING)
    process = start("script.py", mode, stdout=theirs, stderr=theirs, env={"TERM": "xterm"})
    os.close(theirs)
    wait_for("paused", process)
    os.close(ours)
    os.killpg(process.pid, signal.SIGHUP)
    Path("go").touch()
    assert (finish(process).status, saved_iterations()[-1]) == (status, saved)


@pytest.mark.parametrize("caught", [KeyboardInterrupt, SystemExit])
def test_a_script_catches_ctrl_c_either_way(caught):
    with pytest.raises(caught) as raised:
        train(hooks=[sending(signal.SIGINT)])
    assert raised.value.code == 130 and saved_iterations() == [4]


def test_an_interactive_interpreter_survives_ctrl_c_and_can_train_on():
    typed = write("typed", INTERRUPTED).read_text()
    typed += "train(hooks=[ctrl_c])\nprint('reached', train().iteration)\n"
    process = start("-i", fresh=True, stdin=subprocess.PIPE)
    out, err = process.communicate(typed, timeout=120)
    assert "KeyboardInterrupt" in err and "Resuming" in out and "reached 12" in out
