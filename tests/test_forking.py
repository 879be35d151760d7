"""The tests of signals and exit statuses rest on a fork behaving as a new interpreter does."""

import signal
import subprocess

from support import finish, start, write


def test_a_fork_starts_and_ends_as_a_new_interpreter_does():
    write(
        "script.py",
        """
        import atexit, os, signal, sys

        atexit.register(print, "at exit")
        print(__name__, sys.argv[1:], os.getcwd(), os.environ["MINE"], input(), sys.path)
        print(os.getsid(0) == os.getpid(), "hookreg" in sys.modules, os.listdir("/proc/self/fd"))
        print([signal.getsignal(x) for x in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD)])
        print("to stderr", file=sys.stderr)
        sys.exit(7)
        """,
    )

    def outcome(*arguments, **options):
        process = start(*arguments, "a b", env={"MINE": "1"}, stdin=subprocess.PIPE, **options)
        process.stdin.write("typed\n")
        return finish(process)

    for arguments in (["script.py"], ["-m", "script"], ["-c", "import script"]):
        assert outcome(*arguments) == (fresh := outcome(*arguments, fresh=True))
        assert fresh.status == 7

    status, _, err = outcome("-c", "input(); raise KeyError('mine')")
    assert status == 1 and err.startswith("Traceback") and err.endswith("KeyError: 'mine'\n")
    (process := start("-c", "import signal; signal.pause()")).kill()
    assert finish(process).status == -signal.SIGKILL
