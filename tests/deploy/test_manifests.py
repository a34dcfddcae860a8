"""The manifests fit their schemas, each other and the Dockerfile. No cluster is asked."""

import ast
import json
import re
from argparse import ArgumentParser
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import pytest

from pb_runtime.cli.serve.flags import add_arguments

pytestmark = pytest.mark.deploy

PLAIN_TYPES = {"str": str, "int": int, "bool": bool}
RELEASES = ("1.30", "1.37")


def check_kubernetes(manifest, release=RELEASES[-1]):
    from kubernetes_validate import validate

    validate(manifest, release, strict=True)


def kserve_fields(kind):
    """The type of each field, from the classes that KServe generates from its OpenAPI schema."""
    name = re.sub(r"(?<=.)([A-Z])", r"_\1", kind).lower()
    source = Path(find_spec("kserve").origin).with_name("models") / f"{name}.py"
    types, names = (
        ast.literal_eval(re.search(rf"{table} = (\{{.*?\}})", source.read_text(), re.S)[1])
        for table in ("openapi_types", "attribute_map")
    )
    return {names[field]: types[field] for field in types}


def check_kserve(value, kind):
    if found := re.fullmatch(r"list\[(.*)\]", kind):
        assert type(value) is list
        for item in value:
            check_kserve(item, found[1])
    elif found := re.fullmatch(r"dict\(str, (.*)\)", kind):
        check_kserve(list(value.values()), f"list[{found[1]}]")
    elif kind in PLAIN_TYPES:
        assert type(value) is PLAIN_TYPES[kind], f"{value!r} is no {kind}"
    elif kind == "V1ObjectMeta":
        check_kubernetes({"apiVersion": "v1", "kind": "Pod", "metadata": value})
    elif kind == "V1Container":
        check_kubernetes({"apiVersion": "v1", "kind": "Pod", "spec": {"containers": [value]}})
    else:
        fields = kserve_fields(kind)
        for key, item in value.items():
            assert key in fields, f"{kind} has no field {key}"
            check_kserve(item, fields[key])


def check(manifest):
    group, _, version = manifest["apiVersion"].rpartition("/")
    if group == "serving.kserve.io":
        return check_kserve(manifest, version.capitalize() + manifest["kind"])
    for release in RELEASES:
        check_kubernetes(manifest, release)


def flags_of(instructions, container):
    program, command, *given = json.loads(dict(instructions)["ENTRYPOINT"])
    assert (program, command) == ("pb-runtime", "serve")
    assert "command" not in container
    add_arguments(parser := ArgumentParser())
    return parser.parse_args([*given, *container["args"]])


def test_each_manifest_fits_its_schema(manifests):
    assert {"Deployment", "Service", "ServingRuntime", "InferenceService"} <= manifests.keys()
    for manifest in manifests.values():
        check(manifest)


@pytest.mark.parametrize("kind", ["Deployment", "ServingRuntime", "InferenceService"])
def test_the_check_finds_a_misspelt_field(manifests, kind):
    wrong = deepcopy(manifests[kind])
    wrong["spec"]["replica"] = 1
    with pytest.raises(Exception, match=r"'replica' was unexpected|has no field replica"):
        check(wrong)


def test_the_ports_and_labels_lead_to_the_server(manifests, pod, instructions):
    [container] = pod["spec"]["containers"]
    flags = vars(flags_of(instructions, container))
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    assert ports == {name: flags[f"{name}_port"] for name in ("http", "grpc", "metrics")}
    assert {flags[f"{name}_address"] for name in ports} == {"0.0.0.0"}
    assert dict(instructions)["EXPOSE"].split() == list(map(str, ports.values()))
    service = manifests["Service"]["spec"]
    assert [each["targetPort"] for each in service["ports"]] == list(ports)
    selectors = [manifests[k]["spec"]["selector"] for k in ("Deployment", "PodDisruptionBudget")]
    for selector in (service["selector"], *(each["matchLabels"] for each in selectors)):
        assert selector.items() <= pod["metadata"]["labels"].items()


def test_the_pod_has_the_time_to_drain(pod, instructions):
    [container] = pod["spec"]["containers"]
    _, pause = container["lifecycle"]["preStop"]["exec"]["command"]
    needed = int(pause) + flags_of(instructions, container).exit_timeout_secs
    assert pod["spec"]["terminationGracePeriodSeconds"] > needed


def test_the_pod_can_write_where_the_image_does(pod, instructions):
    [container] = pod["spec"]["containers"]
    writable = {each["mountPath"] for each in container["volumeMounts"] if "readOnly" not in each}
    assert {each.split("=")[1] for each in dict(instructions)["ENV"].split()} <= writable


def test_the_serving_runtime_is_where_kserve_looks(manifests, instructions):
    runtime = manifests["ServingRuntime"]
    [container] = runtime["spec"]["containers"]
    flags = flags_of(instructions, container)
    assert (container["name"], flags.http_port) == ("kserve-container", 8080)
    assert flags.model_repository == ["/mnt/models"]
    model = manifests["InferenceService"]["spec"]["predictor"]["model"]
    assert model["runtime"] == runtime["metadata"]["name"]
    assert model["modelFormat"].items() <= runtime["spec"]["supportedModelFormats"][0].items()
