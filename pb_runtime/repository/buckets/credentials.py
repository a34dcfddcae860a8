"""Triton's credential variables and its credential file, as arguments of obstore's stores.

obstore reads each cloud's other variables itself, and with no key it asks the machine for its
identity. No error here quotes what a file holds.
"""

from __future__ import annotations

import configparser
import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pb_runtime.errors import Code, InferenceError

from .urls import BucketUrl, is_endpoint

FILE_VARIABLE = "TRITON_CLOUD_CREDENTIAL_PATH"

# The variable that each field of the credential file replaces.
_VARIABLES = {
    "s3": {
        "key_id": "AWS_ACCESS_KEY_ID",
        "secret_key": "AWS_SECRET_ACCESS_KEY",
        "session_token": "AWS_SESSION_TOKEN",
        "region": "AWS_DEFAULT_REGION",
        "profile": "AWS_PROFILE",
    },
    "gs": {"key_file": "GOOGLE_APPLICATION_CREDENTIALS"},
    "as": {
        "account_str": "AZURE_STORAGE_ACCOUNT",
        "account_key": "AZURE_STORAGE_KEY",
        "auth_type": "AZURE_STORAGE_AUTH_TYPE",
        "client_id": "AZURE_STORAGE_CLIENT_ID",
    },
}
_ENDPOINT_VARIABLES = {
    "s3": ("AWS_ENDPOINT", "AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3"),
    "gs": (),
    "as": ("AZURE_STORAGE_ENDPOINT",),
}
_AWS_ROLES = (
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)
_AZURE_SECRETS = (
    *("AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_ACCESS_KEY", "AZURE_STORAGE_TOKEN"),
    *("AZURE_STORAGE_SAS_KEY", "AZURE_STORAGE_SAS_TOKEN", "AZURE_CLIENT_SECRET"),
)

Fields = dict[str, str]


@dataclass(frozen=True)
class Login:
    arguments: dict[str, Any] = field(repr=False)  # of the store
    origin: str  # where the credentials came from, for an error
    secrets: tuple[str, ...] = field(default=(), repr=False)
    may_be_anonymous: bool = False  # if the machine turns out to have no identity


def find_login(url: BucketUrl) -> Login:
    scheme = url.provider.scheme
    if file := os.environ.get(FILE_VARIABLE):
        fields = dict.fromkeys(_VARIABLES[scheme], "") | _entry_for(url, file)
    else:
        fields = {key: os.environ.get(name, "") for key, name in _VARIABLES[scheme].items()}
    for name in () if scheme == "s3" and url.host else _ENDPOINT_VARIABLES[scheme]:
        if name in os.environ and not is_endpoint(os.environ[name]):
            raise _unusable(f"{name} must have the form http[s]://HOST[:PORT][/PATH]")
    fields = {key: value.strip() for key, value in fields.items()}  # `echo` adds a newline
    return {"s3": _aws, "gs": _google, "as": _azure}[scheme](url, fields, file or "the environment")


def _entry_for(url: BucketUrl, file: str) -> Fields:
    scheme = url.provider.scheme
    entries = _read_json(file, FILE_VARIABLE).get(scheme, {})
    if not isinstance(entries, dict):
        raise _unusable(f'{file}: "{scheme}" must map URL prefixes to credentials')
    prefixes = [prefix for prefix in entries if f"{url}/".startswith(prefix)]
    if not prefixes:
        raise _unusable(f'{file} has no "{scheme}" entry for {url}; the prefix "" fits every URL')
    prefix = max(prefixes, key=len)
    entry = {"key_file": entries[prefix]} if scheme == "gs" else entries[prefix]
    if not isinstance(entry, dict) or not all(isinstance(each, str) for each in entry.values()):
        expected = "a key file's path" if scheme == "gs" else "an object of strings"
        raise _unusable(f'{file}: the "{scheme}" entry "{prefix}" must be {expected}')
    return entry


def _aws(url: BucketUrl, fields: Fields, origin: str) -> Login:
    if bool(fields["key_id"]) != bool(fields["secret_key"]):
        raise _unusable(f"{origin} gives only one of S3's key id and secret key; give both")
    if not fields["key_id"]:
        profile = _aws_profile(fields["profile"])
        fields = fields | profile | {"region": fields["region"] or profile["region"]}
        origin = f"the AWS profile '{fields['profile'] or 'default'}'"
    arguments: dict[str, Any] = {}
    if region := os.environ.get("AWS_REGION") if not os.environ.get(FILE_VARIABLE) else "":
        arguments["region"] = region
    elif fields["region"]:
        arguments["region"] = fields["region"]
    if url.host:
        arguments["endpoint"] = url.host if "://" in url.host else f"http://{url.host}"
        if "AWS_ENDPOINT_URL_S3" in os.environ:  # which obstore would put before the URL's
            arguments["aws_endpoint_url_s3"] = arguments["endpoint"]
    if fields["key_id"]:
        for key in ("key_id", "session_token", "region"):  # obstore panics at such a header
            if not fields[key].isprintable():
                raise _unusable(f"the {key} in {origin} has a line break or a control character")
        keys = {
            "access_key_id": fields["key_id"],
            "secret_access_key": fields["secret_key"],
            "token": fields["session_token"] or None,
            "expires_at": None,
        }
        # As plain arguments, the keys would be mixed with a session token of the environment.
        arguments["credential_provider"] = lambda: keys
        return Login(arguments, origin, (fields["secret_key"], fields["session_token"]))
    has_role = any(map(os.environ.get, _AWS_ROLES))
    if not has_role and os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        return Login(arguments | {"skip_signature": True}, _none("s3", "key_id"))
    return Login(arguments, _machine("s3", "key_id"), may_be_anonymous=not has_role)


def _aws_profile(name: str) -> Fields:
    """The keys and the region in AWS's own files, which obstore does not read."""
    profile: Fields = {}
    for variable, default, title in (
        ("AWS_CONFIG_FILE", "~/.aws/config", "profile {}"),
        ("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials", "{}"),
    ):
        file = os.path.expanduser(os.environ.get(variable) or default)
        parser = configparser.RawConfigParser()
        try:
            parser.read(file, encoding="utf-8-sig")
        except (configparser.Error, UnicodeError):
            raise _unusable(f"{file} is not in the format of AWS's configuration") from None
        section = "default" if name in ("", "default") else title.format(name)
        profile |= parser[section] if parser.has_section(section) else {}
    key_id, secret_key = profile.get("aws_access_key_id"), profile.get("aws_secret_access_key")
    signs_in = any(key.startswith(("sso_", "role_arn", "credential_process")) for key in profile)
    if name and not (key_id and secret_key) and (signs_in or not profile):
        problem = "has no keys of its own" if profile else "does not exist"
        raise _unusable(
            f"the AWS profile '{name}' {problem}; for one that signs in or assumes a role, set"
            " the variables that `aws configure export-credentials --format env` prints"
        )
    return {
        "key_id": key_id or "",
        "secret_key": secret_key or "",
        "session_token": profile.get("aws_session_token", ""),
        "region": profile.get("region", ""),
    }


def _google(url: BucketUrl, fields: Fields, origin: str) -> Login:
    if not (file := fields["key_file"]):
        return Login({}, _machine("gs", "key_file"), may_be_anonymous=True)
    key = _read_json(file, origin)
    kind = "service_account" if "private_key" in key else "application_credentials"
    secrets = (str(key.get(name, "")) for name in ("private_key", "client_secret", "refresh_token"))
    return Login({kind: file}, file, tuple(secrets))


def _azure(url: BucketUrl, fields: Fields, origin: str) -> Login:
    account = fields["account_str"] or url.host.removesuffix(".blob.core.windows.net")
    arguments: dict[str, Any] = {"account_name": account}
    if fields["auth_type"] in ("managed_identity", "default"):
        arguments |= {"client_id": fields["client_id"]} if fields["client_id"] else {}
        return Login(arguments, "the machine's identity")
    if fields["auth_type"] not in ("", "key"):
        raise _unusable(
            f'Azure\'s auth type in {origin} must be "key", "managed_identity" or "default"'
        )
    if key := fields["account_key"]:
        return Login(arguments | {"account_key": key}, origin, (key,))
    if secrets := tuple(filter(None, map(os.environ.get, _AZURE_SECRETS))):
        return Login(arguments, "the environment", secrets)
    return Login(arguments | {"skip_signature": True}, _none("as", "account_key"))


def _machine(scheme: str, key: str) -> str:
    return f"the machine's identity if it has one, since {_lack_of(scheme, key)}"


def _none(scheme: str, key: str) -> str:
    return f"none, since {_lack_of(scheme, key)}"


def _lack_of(scheme: str, key: str) -> str:
    """With a credential file the variable is not read, so setting it would not help."""
    if not (file := os.environ.get(FILE_VARIABLE)):
        return f"{_VARIABLES[scheme][key]} is not set"
    return f"its entry in {file} " + ("is empty" if scheme == "gs" else f'has no "{key}"')


def _read_json(file: str, named_by: str) -> dict[str, Any]:
    try:
        document = json.loads(Path(file).read_bytes())
    except OSError as error:
        # A key is easily put where its path belongs.
        shown = "the credential file" if "{" in file else file
        raise _unusable(f"cannot read {shown}, which {named_by} names: {error.strerror}") from None
    except ValueError as error:
        raise _unusable(f"{file} is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise _unusable(f"{file} must hold a JSON object")
    return document


def _unusable(problem: str) -> InferenceError:
    return InferenceError(problem, Code.INVALID_ARG)
