"""`python -m tests.emulator [--plain] ARGUMENTS` is `python ARGUMENTS` with an emulated GPU.

`--plain` leaves out the sanitizers.
"""

import os
import sys

from tests.emulator import environment

is_plain = sys.argv[1:2] == ["--plain"]
command = [sys.executable, *sys.argv[1 + is_plain :]]
os.execve(sys.executable, command, environment("plain" if is_plain else "sanitized"))
