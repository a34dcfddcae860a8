"""`pb-runtime doctor` in a process of its own."""

import re
import subprocess
import sys


class Doctor:
    """Runs it after the statements of `setup`. `checks` has the verdicts and texts, by subject."""

    def __init__(self, setup="pass", ulimit="", env=None):
        program = f"{setup}\nimport runpy; runpy.run_module('pb_runtime', run_name='__main__')"
        shell = ["bash", "-c", f'ulimit {ulimit} && exec "$@"', "-"] if ulimit else []
        command = [*shell, sys.executable, "-c", program, "doctor"]
        run = subprocess.run(command, env=env, capture_output=True, text=True)
        print(run.stdout, run.stderr)
        self.status, self.text, self.errors = run.returncode, run.stdout, run.stderr
        self.checks = {}
        for verdict, subject, text in re.findall(
            r"^([A-Z]{4}) (.{13})(.*(?:\n .*)*)", self.text, re.M
        ):
            self.checks.setdefault(subject.strip(), []).append((verdict, text))

    def says(self, verdict, subject, *phrases):
        return any(
            found == verdict and all(phrase in text for phrase in phrases)
            for found, text in self.checks.get(subject, ())
        )


def hiding(*modules):
    """The `setup` of a process that has none of these."""
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))"
