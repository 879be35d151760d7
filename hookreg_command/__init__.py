"""The `hookreg` program. It lies outside the package, so that its help needs no import of torch."""

from __future__ import annotations

import sys
from importlib.metadata import version

USAGE = """\
usage: hookreg COMMAND [ARGUMENTS]

  train [OVERRIDES]            Train, or resume CHECKPOINT.DIR. --help lists the config groups.
  resume RUN_DIR [OVERRIDES]   Continue a run with its own settings. --into DIR forks it.
  watch [OVERRIDES] SCRIPT.py [ARGUMENTS]
                               Run any PyTorch script, unchanged, under the guards. In place of
                               the script, give -m MODULE or -- COMMAND.
  diff 'COMMAND' ['COMMAND']   Find where two runs first differ, and whether it is only rounding.
  check [OVERRIDES]            Probe the model, loss and data for faults. Exit 3 if it finds any.
  test RUN_DIR [OVERRIDES]     Evaluate a run's best weights, or else its last.
  predict RUN_DIR [OVERRIDES]  Write the outputs for each test sample there, or to --out.
  export RUN_DIR --out PATH    Write the weights alone: .safetensors, .pt, or a folder.
  report [RUN_DIR...]          Put a run on one page, or compare several, or a sweep's.
  replay INCIDENT_DIR          Run a failed step again, and print where it breaks.
  explain [KIND]               Say what a kind of incident means, or list the kinds.
  hooks [OVERRIDES]            Print the hooks in firing order, and why each is on or off.
  --version
"""


def about(command: str) -> str | None:
    """Return what a command such as `--help` prints, or None for a command that does work."""
    if command == "--version":
        return f"hookreg {version('hookreg')}\n"
    return USAGE if command in ("-h", "--help") else None


def main() -> None:
    if (text := about(next(iter(sys.argv[1:]), "--help"))) is not None:
        print(text, end="")
        return
    from hookreg import cli

    cli.main()
