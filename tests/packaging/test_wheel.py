"""The wheel, built from the sdist and installed far from the checkout. Nothing is downloaded."""

import json
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import numpy as np

PACKAGES = {"pb_runtime", "pb_stub", "triton_python_backend_utils", "c_python_backend_utils"}
MODEL = """\
import numpy as np
import c_python_backend_utils, pb_runtime, pb_stub
import triton_python_backend_utils as pb_utils

def execute(requests):
    files = [module.__file__ for module in (c_python_backend_utils, pb_runtime, pb_stub, pb_utils)]
    return [pb_utils.InferenceResponse([pb_utils.Tensor("FILES", np.array(files, object))])]
"""


def test_the_wheel_holds_the_typed_packages_and_nothing_else(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = [name for name in archive.namelist() if ".dist-info/" not in name]
    assert {name.split("/")[0] for name in names} == PACKAGES
    assert {f"{package}/py.typed" for package in PACKAGES} <= set(names)


def test_the_installed_command_runs_a_model(wheel, tmp_path):
    home = tmp_path / "venv"
    venv.create(home, symlinks=True)
    install = ["install", "--no-deps", "--no-index", "--no-compile", wheel]
    subprocess.run([sys.executable, "-m", "pip", "--python", home, *install], check=True)
    # This lends the dependencies. A lent folder's .pth files are not read, so the checkout,
    # which one of them names, stays out of reach.
    [site] = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(np.__file__).parents[1]))
    (tmp_path / "where.py").write_text(MODEL)

    command = [home / "bin/pb-runtime", "smoke", "where.py", "--json"]
    [model] = json.loads(subprocess.check_output(command, cwd=tmp_path))["models"]
    files = model["requests"][0]["responses"][0]["FILES"]["values"]
    assert {Path(file).relative_to(site).parts[0] for file in files} == PACKAGES


def test_a_hosts_mock_of_the_utils_does_not_reach_its_models(tmp_path):
    for name in ("triton_python_backend_utils", "c_python_backend_utils"):
        (tmp_path / f"{name}.py").touch()
    (tmp_path / "model").mkdir()
    (tmp_path / "model/where.py").write_text(MODEL)
    program = """
from pb_runtime import Runtime
with Runtime("model/where.py") as runtime:
    print(*(file.decode() for file in runtime.infer("where", {})["FILES"]), sep="\\n")
"""
    files = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert {Path(file).parent.name for file in files.splitlines()} == PACKAGES


def test_our_utils_give_way_where_tritons_module_is_compiled_in(tmp_path):
    """This imitates Triton's stub; test_installs.py runs the real one."""
    (tmp_path / "triton_python_backend_utils.py").write_text("OWNER = 'Triton'")
    program = """
import sys
sys.builtin_module_names += ("c_python_backend_utils",)
sys.path.append(sys.argv[1])
import triton_python_backend_utils as pb_utils
print(pb_utils.OWNER, "pb_runtime" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program, tmp_path]) == b"Triton False\n"
