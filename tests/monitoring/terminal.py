"""A real terminal, to run a command in, read its screen and take its picture."""

import io
import os
import pty
import re
import subprocess
import termios
from contextlib import suppress
from itertools import groupby

import pyte
from rich.console import Console
from rich.style import Style
from rich.text import Text

from support import wait_until


class Terminal:
    def __init__(self, command, columns, rows, **options):
        self._ours, theirs = pty.openpty()
        termios.tcsetwinsize(self._ours, (rows, columns))
        os.set_blocking(self._ours, False)
        self._screen = pyte.Screen(columns, rows)
        self._stream = pyte.ByteStream(self._screen)
        unsized = {
            key: value for key, value in os.environ.items() if key not in ("COLUMNS", "LINES")
        }
        options |= dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        options["env"] = unsized | {"TERM": "xterm", "LANG": "C.UTF-8"}
        self.process = subprocess.Popen(["setsid", "--ctty", *command], **options)
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.kill()
        self.process.wait()
        os.close(self._ours)

    def text(self):
        with suppress(OSError):  # there is nothing new, or the command has ended
            while data := os.read(self._ours, 1 << 16):
                self._stream.feed(data)
        return "\n".join(self._screen.display)

    def wait_for(self, look):
        """Returns what `look` finds on the screen."""
        try:
            return wait_until(lambda: look(self.text()), 40)
        except AssertionError:
            raise AssertionError(f"the screen is:\n{self.text()}") from None

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def picture(self, title):
        screen = self._screen
        console = Console(record=True, file=io.StringIO(), width=screen.columns)
        for row in range(len(self.text().rstrip().split("\n"))):
            line = Text()
            for style, cells in groupby(
                map(screen.buffer[row].__getitem__, range(screen.columns)), _style
            ):
                line.append("".join(cell.data for cell in cells), style)
            console.print(line, crop=False, no_wrap=True)
        return re.sub(r"@font-face \{.*?\}\s*", "", console.export_svg(title=title), flags=re.S)


def _style(cell):
    colours = {"color": _colour(cell.fg), "bgcolor": _colour(cell.bg)}
    return Style(**colours, bold=cell.bold, reverse=cell.reverse)


def _colour(name):
    if re.fullmatch("[0-9a-f]{6}", name):
        return f"#{name}"
    return name.replace("bright", "bright_").replace("brown", "yellow")
