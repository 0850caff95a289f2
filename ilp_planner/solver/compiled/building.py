"""Says which sources a build is of, and how to make one.

setup.py runs this file before anything is installed, so it imports only the standard library.
"""

import hashlib
import shlex
import sys
from pathlib import Path

FOLDER = Path(__file__).parent


def source_digest() -> int:
    """Returns a 64-bit hash of the C files and headers."""
    contents = b"".join(path.read_bytes() for path in sorted(FOLDER.glob("[!.]*.[ch]")))
    return int(hashlib.sha256(contents).hexdigest()[:16], 16)


def build_command() -> str:
    """Returns the shell command that builds the library for this copy of the package."""
    root, pip = FOLDER.parents[2], [sys.executable, "-m", "pip", "install"]
    if (root / "setup.py").exists():
        return shlex.join([*pip, "--editable", str(root)])
    reinstall = shlex.join([*pip, "--force-reinstall", "--no-deps"])
    return f"{reinstall} <the checkout, wheel or URL of ilp-planner>"
