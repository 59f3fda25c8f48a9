"""A program on a pseudo-terminal, and what an independent emulator makes of its output."""

import fcntl
import os
import pty
import select
import struct
import subprocess
import termios

import pyte

from harness import FAULT_REPORT, TIMEOUT_S, wait_until


class Terminal:
    def __init__(self, *command, rows=24, columns=80, env=None):
        self._ours, self._theirs = pty.openpty()
        self.screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self.screen)
        self.output = b""
        self.resize(rows, columns)
        self._modes = termios.tcgetattr(self._theirs)
        usual = {"TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": ""}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            env={**os.environ, **usual, **(env or {})},
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print("\n".join(self.lines()))  # pytest shows it with a failure
        os.close(self._ours)
        os.close(self._theirs)
        assert not FAULT_REPORT.search(self.output.decode(errors="replace"))

    def resize(self, rows, columns):
        self.screen.resize(rows, columns)
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def lines(self):
        while select.select([self._ours], [], [], 0)[0]:
            more = os.read(self._ours, 1 << 16)
            self.output += more
            self._stream.feed(more)
        return [line.rstrip() for line in self.screen.display]

    def wait_for(self, text):
        """Returns the screen's lines once one of them holds `text`."""

        def shown():
            lines = self.lines()
            return lines if any(text in line for line in lines) else None

        return wait_until(shown, TIMEOUT_S, repr(text))

    def wait_for_exit(self):
        wait_until(lambda: self.lines() and self.process.poll() is not None, what="its exit")
        self.lines()
        return self.process.returncode

    def is_as_found(self):
        return termios.tcgetattr(self._theirs) == self._modes and not self.screen.cursor.hidden
