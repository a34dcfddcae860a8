"""Objects reach a stub from wherever they were defined: scripts, modules and notebooks."""

import subprocess
import sys
import textwrap

import pytest

from support import write_model

SERVE = """
from pb_runtime import Runtime

runtime = Runtime()
runtime.add("f", f)
print(runtime.infer("f", {"X": 1})["Y"])
"""


def run(folder, *arguments, **files):
    for name, source in files.items():
        (folder / f"{name}.py").write_text(textwrap.dedent(source))
    done = subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)
    return done.stdout.strip() or done.stderr


def test_a_script_serves_what_it_imports_from_beside_itself(tmp_path):
    """`model` is a name that a stub otherwise keeps for its own file."""
    model = "def f(X):\n    import helper\n    return {'Y': X + helper.STEP}"
    main = "from model import f" + SERVE
    assert run(tmp_path, "main.py", main=main, model=model, helper="STEP = 4") == "5"


def test_a_module_that_adds_as_it_is_imported_is_not_imported_again(tmp_path):
    app = "def f(X): return {'Y': X + 1}" + SERVE
    assert run(tmp_path, "-c", "import app", app=app) == "2"


def test_a_package_that_adds_its_own_modules_function_is_not_imported_again(tmp_path):
    (tmp_path / "app").mkdir()
    files = {
        "app/__init__": "from app.models import f" + SERVE,
        "app/models": "def f(X): return {'Y': X + 1}",
    }
    assert run(tmp_path, "-c", "import app", **files) == "2"


@pytest.mark.parametrize("command", [["app.py"], ["-c", "import app"]])
def test_cached_functions_and_properties_are_sent_and_still_cache(tmp_path, command):
    library = "import functools\n@functools.cache\ndef load(): return object()"
    app = textwrap.dedent("""
        import functools, library
        from library import load

        @functools.lru_cache(maxsize=None)
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class f:
            @functools.cached_property
            def weights(self):
                return object()

            def __call__(self, X):
                assert self.weights is self.weights and load is library.load
                return {"Y": [fibonacci(10), fibonacci.cache_info().misses]}
    """)
    assert run(tmp_path, *command, app=app + SERVE, library=library) == "[55 11]"


def test_what_a_script_can_send_only_by_its_name_is_named(tmp_path):
    app = "import typing\nPixels = typing.NewType('Pixels', int)\ndef f(X): return Pixels(X)"
    assert "`Pixels` can be pickled only by its name" in run(tmp_path, "app.py", app=app + SERVE)


def test_a_stub_does_not_start_stubs_without_end(tmp_path):
    app = "from other import f" + SERVE
    other = """
        import sys
        def f(X): return {'Y': X}
        if "app" not in sys.modules:
            import app
    """
    assert "a module that adds models itself" in run(
        tmp_path, "-c", "import app", app=app, other=other
    )


def test_a_folders_model_imports_what_the_host_can_but_its_own_modules_first(tmp_path):
    source = """
        import library, utils
        def execute(requests):
            y = np.array([library.NAME, utils.NAME], object)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("Y", y)])]
    """
    (write_model(tmp_path, "m", source) / "1/utils.py").write_text("NAME = 'own'")
    main = "from pb_runtime import Runtime; print(*Runtime('m').infer('m', {})['Y'])"
    hosts = "NAME = 'host'"
    assert run(tmp_path, "main.py", main=main, library=hosts, utils=hosts) == "b'host' b'own'"


def test_a_function_can_start_workers_of_its_own(tmp_path):
    work = """
        import multiprocessing
        def square(x): return x * x
        def f(X):
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                return {"Y": pool.map(square, [X + 2])[0]}
    """
    assert run(tmp_path, "main.py", main="from work import f" + SERVE, work=work) == "9"


def test_a_jupyter_cell_is_served_edited_and_shown_in_tracebacks(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    for variable in ("IPYTHONDIR", "JUPYTER_RUNTIME_DIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    kernel, client = manager.start_new_kernel(cwd=tmp_path)

    def cell(code):
        said = []

        def note(message):
            said.append(message["content"].get("text") or message["content"].get("evalue") or "")

        client.execute_interactive(code, output_hook=note, timeout=90)
        return "".join(said).strip()

    try:
        assert cell("from pb_runtime import Runtime\nruntime = Runtime()") == ""
        cell("class Net:\n    def __call__(self, X):\n        return {'Y': X * FACTOR}")
        ask = "runtime.add('net', Net)\nprint((await runtime.ainfer('net', {'X': 7}))['Y'])"
        assert cell(f"FACTOR = 2\n{ask}") == "14"
        assert cell(f"FACTOR = 3\n{ask}") == "21"
        assert "return {'Y': X * FACTOR}" in cell(f"FACTOR = None\n{ask}")
    finally:
        client.stop_channels()
        kernel.shutdown_kernel()
