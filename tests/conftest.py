import gc
import multiprocessing
import os
import sys

import pytest
import torch
from support import SHARDED, Outcome

from hookreg import cli
from hookreg.core import registry
from hookreg.engine.dispatch import TURNED_OFF

if not os.environ.get("HOOKREG_TEST_GPU"):  # see `make test-gpu`
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONDONTWRITEBYTECODE"] = ""  # or each process compiles hookreg anew
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.set_num_threads(1)


# Many tests in these files start processes or train for long.
SLOW_FILES = """
    batch_weights causes changing_models clusters commands comparison cost crash_causes
    data_identity endings every_host families hangs healthy_runs hosts install language_model launch
    mirror norm_statistics outputs processes profiling_hooks ranks_data ranks_resume ranks_together
    relaunch release_1 release_2 resume resume_command sanity_check secrets self_supervised
    self_supervised_formulas sharded slow_run splits srun stand_in streams sweeps tables
    time_and_memory users_ddp watch_scripts
""".split()  # noqa: SIM905


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.stem.removeprefix("test_") in SLOW_FILES:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.freeze()  # or each full collection searches all of torch for garbage


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, request):
    """Each test has its own working folder, and takes what it registers or imports away with it.

    A detector that has raised, in any process that the test started, fails the test.
    """
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    registered = [(each.entries, dict(each.entries)) for each in registry.REGISTRIES]
    yield
    for log in tmp_path.rglob("log*.txt") if "raising_detector" not in request.keywords else ():
        said = log.read_text(errors="replace") if log.is_file() else ""
        assert TURNED_OFF not in said, said
    # torch would raise in a later test for a worker of a loader that this one has left behind.
    if multiprocessing.active_children():
        gc.collect()
    if SHARDED and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    for entries, before in registered:
        entries.clear()
        entries.update(before)
    for name, module in list(sys.modules.items()):
        if module and str(vars(module).get("__file__")).startswith(str(tmp_path)):
            del sys.modules[name]


@pytest.fixture
def command(capsys, request):
    """The command line, in this process."""

    def call(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            cli.main(arguments)
        outcome = Outcome(exit_.value.code, *capsys.readouterr())
        request.node.user_properties.append(("stderr", outcome.err))  # for the drill
        return outcome

    return call
