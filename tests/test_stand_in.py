"""A process keeps its accelerator for good, so the stand-in's tests have one of their own."""

import shutil

import pytest
from support import ROOT, finish, start


@pytest.mark.skipif(not shutil.which("g++"), reason="the stand-in device is built with g++")
def test_the_loop_on_the_stand_in_device():
    arguments = (
        "-m",
        "pytest",
        "-q",
        "--tb=short",
        "-p",
        "no:cacheprovider",
        ROOT / "tests/stand_in",
    )
    outcome = finish(start(*map(str, arguments), fresh=True), timeout=600)
    assert outcome.status == 0 and " passed" in outcome.out, (
        outcome.out[-8000:] + outcome.err[-2000:]
    )
