"""Runs seeded scenarios under release 1 and under the working tree, and compares them bit for bit.

python tests/compat.py [WORD ...]    only the scenarios whose names hold one of the words

It needs the repository's history. The scenarios are in compat_runs.py.
"""

import io
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

RELEASE = "5c3049e"
ROOT = Path(__file__).resolve().parents[1]


def extract_release(folder):
    archive = ["git", "-C", ROOT, "archive", RELEASE, "hookreg", "conf"]
    with tarfile.open(fileobj=io.BytesIO(subprocess.check_output(archive))) as files:
        files.extractall(folder, filter="data")


def compare(words):
    """One interpreter for each side. The working tree's resumes what release 1's has begun."""
    with tempfile.TemporaryDirectory() as scratch:
        extract_release(release := Path(scratch, "release"))

        def side(name, code):
            env = os.environ | {"PYTHONPATH": str(code), "OMP_NUM_THREADS": "1"}
            command = [sys.executable, ROOT / "tests/compat_runs.py", name, code, *words]
            return command, {"cwd": scratch, "env": env, "text": True}

        command, options = side("old", release)
        with subprocess.Popen(command, stdout=subprocess.PIPE, **options) as old:
            command, options = side("new", ROOT)
            with subprocess.Popen(command, stdin=old.stdout, **options) as new:
                pass
    return int(bool(old.returncode or new.returncode))


if __name__ == "__main__":
    sys.exit(compare(sys.argv[1:]))
