"""`hookreg train`, from a checkout."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from hookreg.cli import main

    sys.argv.insert(1, "train")
    main()
