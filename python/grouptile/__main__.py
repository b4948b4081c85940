"""The `grouptile` command."""

import signal
import sys
import warnings

from . import _native


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own handler would wait for the command to finish
    warnings.showwarning = lambda message, *_, **__: print(f"grouptile: warning: {message}", file=sys.stderr)
    arguments = sys.argv[1:]
    launcher = [sys.executable, *sys.orig_argv[1 : len(sys.orig_argv) - len(arguments)]]  # `-m grouptile`, or a script
    sys.exit(_native.main(["grouptile", *arguments], launcher))


if __name__ == "__main__":
    main()
