"""What a check finds, shown as soon as it is known. No text is read as markup."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from rich.console import Console
from rich.text import Text

from pb_runtime.errors import InferenceError
from pb_runtime.profiling.text import printable

_STYLES = {"PASS": "bold green", "WARN": "bold yellow", "FAIL": "bold red", "SKIP": "dim"}
_SUBJECT_WIDTH = 13
_INDENT = " " * (len("PASS ") + _SUBJECT_WIDTH)


class Diagnosis(NamedTuple):
    verdict: Literal["PASS", "WARN", "FAIL", "SKIP"]
    text: str
    advice: str = ""
    subject: str = ""  # if it is not the check's own


class Checkup:
    def __init__(self) -> None:
        self._console = Console(soft_wrap=True, width=80)  # unwrapped, a command can be copied
        self._counts: Counter[str] = Counter()

    def run(self, subject: str, check: Callable[[], Iterable[Diagnosis]]) -> None:
        """A check that raises has failed, and the others still run."""
        try:
            for diagnosis in check():
                self._show(subject, diagnosis)
        except BrokenPipeError:
            raise
        except Exception as error:
            advice = "Mend what is named above. If nothing is, reinstall pb-runtime in a new venv"
            self._show(subject, Diagnosis("FAIL", reason_of(error), advice))

    def finish(self) -> bool:
        """Whether the machine is sound."""
        passed, warned, failed = (self._counts[each] for each in ("PASS", "WARN", "FAIL"))
        summary = Text.assemble("\n", (f"{passed} passed", "green"))
        if warned:
            summary.append(", ").append(f"{warned} warning{'s' * (warned > 1)}", "yellow")
        if failed:
            summary.append(", ").append(f"{failed} failed", "bold red")
        self._console.print(summary)
        return not failed

    def _show(self, subject: str, diagnosis: Diagnosis) -> None:
        self._counts[diagnosis.verdict] += 1
        line = Text.assemble(
            (diagnosis.verdict, _STYLES[diagnosis.verdict]),
            (f" {diagnosis.subject or subject:{_SUBJECT_WIDTH}}", "bold"),
            self._indented(diagnosis.text),
        )
        if diagnosis.advice:
            line.append(f"\n{_INDENT}{self._indented(diagnosis.advice)}", "cyan")
        self._console.print(line)

    def _indented(self, text: str) -> str:
        text = f"\n{_INDENT}".join(map(printable, text.strip().splitlines()))
        encoding = self._console.encoding
        return text.encode(encoding, "backslashreplace").decode(encoding)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, InferenceError) else f"{type(error).__name__}: {error}"


def size_text(size: int) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.1f} GiB"
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
