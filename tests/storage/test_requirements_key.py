"""Which changes to a model's requirements build a new environment, and which do not."""

import pytest

from pb_runtime.repository.requirements import Requirements

TEXT = "--index-url https://me:old@index.test/simple\nsix==1.16.0\n-c pins.txt\n./lib[fast]\n"


def write(folder):
    (folder / "lib").mkdir(parents=True)
    (folder / "lib/lib.py").write_text("X = 1")
    (folder / "pins.txt").write_text("idna<4\n-c pins.txt")
    (folder / "requirements.txt").write_text(TEXT)
    return folder


def key(folder):
    return Requirements(folder / "requirements.txt").key


@pytest.mark.parametrize(
    ("file", "content", "is_same"),
    [
        ("requirements.txt", TEXT.replace("\n", "  # why\r\n\r\n").encode("utf-16"), True),
        ("requirements.txt", TEXT.replace("old", "new").encode(), True),
        ("lib/build/lib/lib.py", b"X = 1", True),
        ("lib/lib.egg-info/PKG-INFO", b"Name: lib", True),
        ("1/model.py", b"", True),
        ("requirements.txt", TEXT.replace("1.16", "1.17").encode(), False),
        ("requirements.txt", TEXT.replace("index.test", "other.test").encode(), False),
        ("pins.txt", b"idna<3", False),
        ("lib/lib.py", b"X = 2", False),
    ],
)
def test_only_what_would_be_installed_counts(tmp_path, file, content, is_same):
    first, second = write(tmp_path / "first"), write(tmp_path / "second")
    (second / file).parent.mkdir(parents=True, exist_ok=True)
    (second / file).write_bytes(content)
    assert (key(first) == key(second)) is is_same


def test_a_variable_counts_by_its_value(tmp_path, monkeypatch):
    (tmp_path / "requirements.txt").write_text("lib @ https://index.test/${RELEASE}/lib.zip")
    monkeypatch.setenv("RELEASE", "1")
    first = key(tmp_path)
    monkeypatch.setenv("RELEASE", "2")
    assert key(tmp_path) != first
