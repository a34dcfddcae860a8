"""The Dockerfile's commands, with no container engine.

A new venv stands in for the base image, and a temporary folder for its root. The server
listens on loopback in place of every interface. Under root, it runs as the image's user.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from serving import Server
from support import wait_until, write_model

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(900)]

CHECKOUT = Path(__file__).parents[2]
MODEL = """
    import os, sys, time

    class TritonPythonModel:
        def initialize(self, args):
            while os.path.exists(args["model_repository"] + "/hold"):
                time.sleep(0.01)

        def execute(self, requests):
            facts = np.array([str(os.getpid()), str(os.getuid()), sys.prefix], object)
            return [pb_utils.InferenceResponse([pb_utils.Tensor("FACTS", facts)])]
"""


class Image:
    def __init__(self, root, instructions):
        self.root = root
        self.settings = dict(instructions)
        self.uid, gid = map(int, self.settings["USER"].split(":"))
        become = ["setpriv", f"--reuid={self.uid}", f"--regid={gid}", "--clear-groups"]
        self.as_user = [*(become if os.getuid() == 0 else []), "env", f"--chdir={root}"]
        self.env = {"PATH": f"{root}/usr/bin:{os.defpath}", "CUDA_VISIBLE_DEVICES": ""}
        self._arguments = {}
        for instruction, value in instructions:
            if instruction not in ("COMMENT", "USER", "EXPOSE", "ENTRYPOINT", "CMD"):
                getattr(self, f"_{instruction.lower()}")(value)

    def inside(self, text):
        """With each absolute path moved under the root."""
        return re.sub(r"""(?<![^\s="'])/""", f"{self.root}/", text)

    def serve(self, arguments=None):
        command = json.loads(self.settings["ENTRYPOINT"])
        flags = [*command[2:], *(arguments or json.loads(self.settings["CMD"]))]
        flags = [self.inside(flag).replace("0.0.0.0", "127.0.0.1") for flag in flags]
        [repository] = [flag for flag in flags if flag.startswith("--model-repository=")]
        flags = [flag for flag in flags if flag != repository and "-port=" not in flag]
        program = [*self.as_user, *command[:2]]
        return Server(repository.partition("=")[2], *flags, command=program, env=self.env)

    def run(self, *command):
        """As the one who builds, with this machine's settings for pip."""
        own = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
        env = own | self._arguments | {"PATH": self.env["PATH"]}
        subprocess.run(command, cwd=self.root, env=env, check=True, umask=0o022)

    def _from(self, _):
        def is_usable(python):  # one under root's home is out of the user's reach
            check = [*self.as_user, python, "-c", "import venv"]
            return subprocess.run(check, env=self.env, capture_output=True).returncode == 0

        python = next(filter(is_usable, [os.path.realpath(sys.executable), "/usr/bin/python3"]))
        self.run(python, "-m", "venv", "--without-pip", "usr")
        self.run(sys.executable, "-m", "pip", "--python", "usr/bin/python", "install", "pip")
        (self.root / "tmp").mkdir()
        (self.root / "tmp").chmod(0o1777)

    def _arg(self, value):
        self._arguments.update([value.split("=", 1)])

    def _env(self, value):
        self.env.update(each.split("=", 1) for each in self.inside(value).split())

    def _copy(self, value):
        *sources, target = self.inside(value).split()
        Path(target).mkdir(parents=True, exist_ok=True)
        for source in (CHECKOUT / each for each in sources):
            if source.is_dir():
                shutil.copytree(source, target, dirs_exist_ok=True)
            else:
                shutil.copy(source, target)

    def _run(self, value):
        self.run("sh", "-c", self.inside(value))


@pytest.fixture(scope="module")
def image(instructions):
    with tempfile.TemporaryDirectory() as root:  # pytest's own folders are private
        os.chmod(root, 0o755)
        yield Image(Path(root), instructions)


@pytest.fixture
def models(image):
    """The repository, which is also where KServe would put it."""
    folder = image.root / "models"
    for name in ("steady", "shaky"):
        write_model(folder, name, MODEL, "")
    shutil.copytree(folder, image.root / "mnt/models", dirs_exist_ok=True)
    yield folder
    for each in folder.iterdir():
        shutil.rmtree(each)


def facts(server, name):
    reply = server.request("POST", f"/v2/models/{name}/infer", {"inputs": []})
    assert reply.status == 200, reply.body
    pid, uid, prefix = reply.json()["outputs"][0]["data"]
    return int(pid), int(uid), Path(prefix)


def test_the_image_serves_on_each_port_and_is_not_root(image, models):
    with image.serve() as server:
        _, uid, prefix = facts(server, "steady")
        assert server.client("grpc").is_model_ready("steady")
        assert server.metric('nv_inference_count{model="steady",version="1"}') == 1
        assert server.stop() == 0
    assert image.uid != 0
    assert (uid, prefix) == (os.getuid() or image.uid, image.root / "usr")


def test_the_image_has_the_libraries_of_its_extras(image):
    image.run(*image.as_user, "python", "-c", "import obstore, onnxruntime, treelite")


def test_the_serving_runtimes_arguments_start_it(image, models, manifests):
    [container] = manifests["ServingRuntime"]["spec"]["containers"]
    with image.serve(container["args"]) as server:
        assert facts(server, "steady")


def test_its_user_can_build_an_environment_and_then_only_read_it(image, models):
    folder = models / "steady"
    image.run("pip", "download", "--only-binary=:all:", f"--dest={folder}/wheels", "numpy")
    (folder / "requirements.txt").write_text("--no-index\n--find-links wheels\nnumpy")
    (folder / "config.pbtxt").write_text(
        'parameters { key: "PB_REQUIREMENTS" value { string_value: "requirements.txt" } }'
    )
    with image.serve() as server:
        *_, prefix = facts(server, "steady")
    assert prefix.is_relative_to(image.root / "cache")
    image.run("chmod", "-R", "a-w", "cache/pb-runtime")
    try:
        with image.serve() as server:
            assert facts(server, "steady")[2] == prefix
    finally:
        image.run("chmod", "-R", "u+w", "cache/pb-runtime")


@pytest.mark.parametrize(
    ("more", "failing"), [([], []), (["--strict-readiness=true"], ["readinessProbe"])]
)
def test_the_pod_stays_in_service_while_one_model_restarts(image, models, pod, more, failing):
    [container] = pod["spec"]["containers"]
    probes = {key: value["httpGet"] for key, value in container.items() if key.endswith("Probe")}
    assert len(probes) == 3
    with image.serve([*container["args"], *more]) as server:

        def passes(path, port="http"):
            return server.request("GET", path, port=port).status == 200

        assert all(passes(**probe) for probe in probes.values())
        (models / "shaky/hold").touch()
        os.kill(facts(server, "shaky")[0], signal.SIGKILL)
        wait_until(lambda: not passes("/v2/models/shaky/ready"))
        assert [name for name, probe in probes.items() if not passes(**probe)] == failing
        assert facts(server, "steady")
        (models / "shaky/hold").unlink()
        wait_until(lambda: passes("/v2/models/shaky/ready"))
        assert facts(server, "shaky")
