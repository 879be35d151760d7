"""The one way to write a file or a folder, and the rule that paths are local."""

import ast
import os
import signal
import stat
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from faults import marked_data
from support import ROOT, SHORT, hook, python, train, write

import hookreg
from hookreg._internal.files import replacing, replacing_path, write_file
from hookreg.config.values import convert

WRITERS = {
    *("write_text", "write_bytes", "save_file", "save_pretrained", "export_chrome_trace"),
    *("savefig", "tofile", "FileHandler", "SummaryWriter", "FileSystemWriter", "mkstemp"),
    *("torch.save", "np.save", "np.savez", "np.savetxt", "OmegaConf.save", "rename", "os.replace"),
    *("shutil.copy", "shutil.copy2", "shutil.copyfile", "shutil.copytree", "shutil.move"),
}
SAFE_BLOCKS = {"replacing", "replacing_path", "scratch_folder", "writing_in", "TemporaryDirectory"}
OTHER_WRITERS = {
    "data/streams.py: torch.save": "to memory",
    "explain/ranks/comparer.py: open": "the null device",
    "explain/ranks/last_words.py: open": "temporary files that are written in place",
    "explain/ranks/last_words.py: write_text": "a mark in a file that another rank holds open",
    "integrations/diffing/command.py: open": "a command's output, in a temporary folder",
    "integrations/watching/startup/sitecustomize.py: write_text": "hookreg could not be imported",
    "_internal/jsonl.py: open": "appends whole lines",
    "_internal/log.py: open": "the null device",
    "engine/logs.py: FileHandler": "the log, which grows",
    "checkpoint/sharded_format.py: FileSystemWriter": "syncs; then replace_with",
    "checkpoint/store.py: shutil.copytree": "hard links; then replace_with",
    "hooks/reporting/tensorboard.py: SummaryWriter": "event files, which grow",
    "integrations/hub.py: rename": "moves a whole folder to a free name",
    "integrations/rank_states.py: torch.save": "to memory",
    "runs/report/curves.py: savefig": "to memory",
    "runs/commands/exporting.py: save_file": "in a scratch folder",
    "runs/commands/predicting.py: open": "the spool, in a scratch folder",
    "runs/commands/predicting.py: torch.save": "to memory",
}


def names():
    return sorted(path.name for path in Path().iterdir())


def direct_writes(node):
    if isinstance(node, ast.With):
        calls = (x.context_expr for x in node.items if isinstance(x.context_expr, ast.Call))
        if any(ast.unparse(call.func).split(".")[-1] in SAFE_BLOCKS for call in calls):
            return
    if isinstance(node, ast.Call):
        last = (name := ast.unparse(node.func)).split(".")[-1]
        yield from {name, last} & WRITERS
        given = [*node.args, *(x.value for x in node.keywords if x.arg == "mode")]
        modes = [set(str(x.value)) for x in given if isinstance(x, ast.Constant)]
        if last == "open" and any(x <= set("rwaxbt+") and x & set("wax+") for x in modes):
            yield last
    for child in ast.iter_child_nodes(node):
        yield from direct_writes(child)


def test_no_writer_goes_around_the_files_module():
    sample = "p.write_text(x); open(p, 'w'); p.open('rb')\nwith replacing(p) as f: torch.save(x, f)"
    assert list(direct_writes(ast.parse(sample))) == ["write_text", "open"]
    package = ROOT / "hookreg"
    found = {
        f"{path.relative_to(package).as_posix()}: {name}"
        for path in package.rglob("*.py")
        if path != package / "_internal/files.py"
        for name in direct_writes(ast.parse(path.read_text()))
    }
    assert found - OTHER_WRITERS.keys() == set(), "Write through hookreg/_internal/files.py."


def test_two_writers_of_one_file_do_not_mix():
    with replacing(Path("x")) as first:
        first.write(b"the first, and longer")
        write_file(Path("x"), "second")
        assert Path("x").read_text() == "second"
    assert Path("x").read_text() == "the first, and longer" and names() == ["x"]


def test_many_writers_of_one_folder_leave_one_whole_folder():
    def write_folder(number):
        with replacing_path(Path("x")) as new:
            write(new / "a", str(number)), write(new / "b", str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_folder, range(60)))
    assert Path("x/a").read_text() == Path("x/b").read_text() and names() == ["x"]


def test_a_failed_write_leaves_the_old_folder():
    write("x/a", "old")
    with pytest.raises(ZeroDivisionError), replacing_path(Path("x")) as new:
        write(new / "a", "new"), 1 / 0
    assert Path("x/a").read_text() == "old" and names() == ["x"]


@pytest.mark.slow
def test_a_killed_writer_leaves_the_old_file_and_the_next_one_tidies_up():
    write("x", "old")
    program = """if True:
        import os, pathlib
        from hookreg._internal.files import replacing, replacing_path
        with replacing(pathlib.Path("x")) as file, replacing_path(pathlib.Path("y")) as new:
            file.write(b"half"), file.flush(), new.mkdir()
            os.kill(os.getpid(), 9)
    """
    assert python("-c", program, fresh=True).status == -signal.SIGKILL
    assert Path("x").read_text() == "old" and len(names()) == 3
    write_file(Path("x"), "new")
    assert names() == ["x"]


@pytest.mark.slow
def test_what_hooks_and_commands_write_is_synced_and_has_the_umasks_mode(command, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.fstat(fd).st_ino), fsync(fd)))
    picture = hook(on_start=lambda task: task.log_image("x", torch.rand(4, 4)))
    umask = os.umask(0o027)
    try:
        hooks = "HOOKS=[profile,layer_memory,complexity]", "HOOKS.NAN.ACTION=skip"
        train(*hooks, train_data=marked_data(5, value=torch.nan), hooks=[picture])
        assert command("export", "run", "--out", "w.safetensors").status == 0
        assert command("report", "run").status == 0
    finally:
        os.umask(umask)
    files = [x for x in Path().rglob("*.*") if x.is_file() and x.name not in ("log.txt", ".lock")]
    files = [x for x in files if x.suffix != ".jsonl"]
    assert {"step.pt", "w.safetensors", "cpu_time_rank0.txt"} <= {x.name for x in files}
    assert {stat.S_IMODE(x.stat().st_mode) for x in files} == {0o640}
    assert [x for x in files if x.stat().st_ino not in synced] == []


@pytest.mark.parametrize(
    "arguments",
    [
        "train CHECKPOINT.DIR=URL",
        "train --multirun CHECKPOINT.DIR=URL SEED_VALUE=1,2",
        "train --multirun hydra.sweep.dir=URL SEED_VALUE=1,2",
        "train CHECKPOINT.INIT_FROM=URL",
        "train DATA=image_folder DATA.ROOT=URL",
        "train DATA=image_folder +DATA.TRAIN.DATASET.root=URL",
        "train HOOKS=[profile] PROFILING.OUTPUT_FOLDER=URL",
        "train --config-dir URL",
        "watch URL/script.py",
        "watch CHECKPOINT.DIR=URL script.py",
        "replay URL",
        "report URL",
        "report run --out URL/page.html",
        "test URL",
        "test run --checkpoint URL",
        "predict run --out URL",
        "export run --out URL/w.pt",
    ],
)
def test_a_url_is_refused_and_makes_no_folder(command, arguments):
    write("script.py", "")
    assert "run" not in arguments.split() or command("train", *SHORT).status == 0
    before = names()
    outcome = command(*arguments.replace("URL", "memory://bucket/x").split())
    assert outcome.status == 2 and "memory://... is a URL" in outcome.err, outcome
    assert names() == before


def test_a_url_is_known_as_a_path_object_and_in_a_list_but_a_folder_with_a_colon_is_none():
    for value, kind in [(Path("memory://b/x"), Path), (["a", "zip::memory://b"], list[Path])]:
        with pytest.raises(hookreg.ConfigError, match=r"KEY: .* is a URL"):
            convert("KEY", value, kind)
    assert convert("KEY", "memory://b", str | Path) == "memory://b"
    Path("memory:").mkdir()
    assert convert("KEY", "memory:/b", Path) == Path("memory:/b")
