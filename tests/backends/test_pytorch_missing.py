"""The `pytorch` backend where PyTorch is not installed."""

import pytest

from pb_runtime import InferenceError, Runtime


@pytest.mark.parametrize("file", ["model.pt", "model.pt2"])
def test_the_missing_extra_is_named(tmp_path, monkeypatch, file):
    (folder := tmp_path / "models/m/1").mkdir(parents=True)
    (folder / file).touch()
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['torch'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    with pytest.raises(InferenceError, match=r"pip install 'pb-runtime\[torch\]'"):
        Runtime(tmp_path / "models")
