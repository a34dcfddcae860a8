"""The files of deploy/, parsed. Only `make test-deploy` has the parsers, so they import late."""

from pathlib import Path

import pytest

DEPLOY = Path(__file__).parents[2] / "deploy"


@pytest.fixture(scope="session")
def manifests():
    """By kind."""
    import yaml

    found = [yaml.safe_load(file.read_text()) for file in DEPLOY.glob("k*/*.yaml")]
    by_kind = {each["kind"]: each for each in found}
    assert len(by_kind) == len(found)
    return by_kind


@pytest.fixture(scope="session")
def pod(manifests):
    return manifests["Deployment"]["spec"]["template"]


@pytest.fixture(scope="session")
def instructions():
    """The Dockerfile's, as pairs such as ("USER", "1000")."""
    from dockerfile_parse import DockerfileParser

    parsed = DockerfileParser(str(DEPLOY / "Dockerfile")).structure
    return [(each["instruction"], each["value"]) for each in parsed]
