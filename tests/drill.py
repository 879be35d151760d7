"""The fault drill: a pytest plugin that runs the test of each fault, and prints the result."""
# ruff: noqa: E501

import re

import pytest
from faults import incidents
from support import lines

from hookreg import Incident

FAULTS = {
    "NaN in one sample": "hooks/test_check_nan.py::test_the_basic_faults[sample]",
    "A layer that overflows": "hooks/test_check_nan.py::test_the_basic_faults[overflow]",
    "NaN in backward only": "hooks/test_check_nan.py::test_the_basic_faults[backward]",
    "An unused parameter": "hooks/test_parameter_guards.py::test_unused_parameters_are_named_once_for_each_set[fp32]",
    "The same under DDP": "engine/parallel/test_ranks_together.py::test_a_parameter_unused_on_one_rank_is_named_before_the_update",
    "NaN on one rank": "engine/parallel/test_ranks_together.py::test_a_nan_on_one_rank_is_skipped_by_all_at_that_step[nan-output-9]",
    "10 against 30 batches": "engine/parallel/test_ranks_data.py::test_uneven_ranks_train_on_every_sample_once_with_collectives_in_hooks[False-counts3]",
    "SIGKILL, and a bit-identical resume": "engine/test_processes.py::test_a_second_process_is_refused_until_the_first_is_killed",
    "SIGTERM": "engine/test_processes.py::test_a_signal_to_all_processes_saves_at_the_next_safe_point[15-2-saved0]",
    "A truncated checkpoint": "engine/checkpoints/test_checkpoints.py::test_a_corrupt_newest_file_is_reported_and_the_one_before_is_used[truncate]",
    "A stalled rank": "engine/parallel/test_ranks_together.py::test_a_stall_names_the_rank_and_where_it_is_and_ends_the_job[loader]",
    "A misspelt hook method or key": "core/test_registry.py::test_a_misspelt_method_or_key_ends_the_command",
    "One dominating gradient": "hooks/test_parameter_guards.py::test_the_parameter_behind_a_jump_is_named_with_icefalls_figures[sgd]",
    "101 test samples on 2 ranks": "engine/parallel/test_ranks_data.py::test_test_metrics_count_each_sample_once[2-101]",
    "Loss-scale collapse": "hooks/test_loss_scale.py::test_overflow_that_persists_is_a_collapse[dynamic-24]",
    "A full disk": "engine/checkpoints/test_checkpoints.py::test_a_write_that_fails_halfway_loses_nothing",
    "Drifting replicas": "engine/parallel/test_ranks_together.py::test_replicas_that_drift_apart_are_caught_and_not_saved",
}  # fmt: skip
_TELLING = re.compile(r"^(?:\S+ \S+ \w+| ) ((?:Resuming|Stopped by|OSError).*)", re.MULTILINE)

_told = {}
_missed = set()


def pytest_configure(config):
    """An id that no test has is an error of pytest's own."""
    config.args = [str(config.rootpath / "tests" / test) for test in FAULTS.values()]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    test = item.nodeid.removeprefix("tests/")
    if not report.passed:
        _missed.add(test)
    if call.when == "call":
        _told[test] = _what_hookreg_said(item)
    return report


def _what_hookreg_said(item):
    """Its incidents and the turns in its log; or else its errors; or else its result."""
    folder = item.funcargs["tmp_path"]
    said = [str(Incident(**line)) for line in incidents(folder / "run")[:2]]
    if (log := folder / "run/log.txt").exists():
        said += _TELLING.findall(log.read_text())
    said = said or [text for name, text in item.user_properties if name == "stderr" and text]
    if not said and (metrics := folder / "run/metrics.jsonl").exists():
        last = lines(metrics)[-1]
        said = [f"It counted {last['samples']} samples, with a top1 of {last.get('top1')}."]
    return [line.splitlines()[0].replace(f"{folder}/", "") for line in dict.fromkeys(said)]


def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    for fault, test in FAULTS.items():
        is_handled = test in _told and test not in _missed
        write(f"{'ok  ' if is_handled else 'MISS'} {fault}", green=is_handled, red=not is_handled)
        for line in _told.get(test, ()):
            write(f"       {line:.170}")


def pytest_sessionfinish(session):
    if _missed or len(_told) < len(FAULTS):  # a skip is a miss too
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
