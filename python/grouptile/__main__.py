"""The `grouptile` command."""

import signal
import sys

from . import _native


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the command to finish
    sys.exit(_native.main(["grouptile", *sys.argv[1:]]))


if __name__ == "__main__":
    main()
