"""Generate every secret of one deployment, for plain machines and for Kubernetes."""

import datetime
import json
import os
import secrets
import shlex
from collections.abc import Mapping
from pathlib import Path

import zmq
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from rubricd.errors import StartupError

# Clients expect this name wherever a frontend runs, so no host name need be known in advance.
TLS_NAME = "rubricd"
CERTIFICATE_DAYS = 3650


def write_credentials(directory: Path) -> None:
    """Write the files, private to this user. `directory` is absolute, and empty or absent."""
    if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
        raise StartupError(
            f"{directory} exists and is not an empty directory. Credentials are never overwritten: "
            "name a new one."
        )
    files = _build_files(directory)
    directory.mkdir(parents=True, exist_ok=True)
    directory.chmod(0o700)
    (directory / "kubernetes").mkdir(0o700)
    for name, text in files.items():
        with open(directory / name, "x", encoding="utf-8", opener=_open_private) as file:
            file.write(text)


def _build_files(directory: Path) -> dict[str, str]:
    token, password, api_key = (secrets.token_hex(32) for _ in range(3))
    certificate, key = _generate_certificate()
    frontend_public, frontend_secret = (z85.decode() for z85 in zmq.curve_keypair())
    worker_public, worker_secret = (z85.decode() for z85 in zmq.curve_keypair())
    frontend = {
        "RUBRICD_TOKEN": token,
        "RUBRICD_QUEUE_SECRET_KEY": frontend_secret,
        "RUBRICD_QUEUE_PEER_KEY": worker_public,
    }
    worker = {"RUBRICD_QUEUE_SECRET_KEY": worker_secret, "RUBRICD_QUEUE_PEER_KEY": frontend_public}
    client = {"RUBRICD_TOKEN": token, "RUBRICD_TLS_NAME": TLS_NAME}
    certificate_file, key_file = str(directory / "tls.crt"), str(directory / "tls.key")
    return {
        ".gitignore": "*\n",  # the directory is often made inside a clone
        "tls.crt": certificate,
        "tls.key": key,
        "frontend.env": _format_shell_exports(
            frontend | {"RUBRICD_TLS_CERT": certificate_file, "RUBRICD_TLS_KEY": key_file}
        ),
        "worker.env": _format_shell_exports(worker),
        "client.env": _format_shell_exports(client | {"RUBRICD_TLS_CA": certificate_file}),
        "kubernetes/access.json": _format_kubernetes_secrets(
            frontend=frontend,
            tls={"tls.crt": certificate, "tls.key": key},
            worker=worker,
            client=client | {"tls.crt": certificate},
            vllm={"VLLM_API_KEY": api_key},
        ),
        # A separate file, because the database keeps its password when the others are rotated.
        "kubernetes/store.json": _format_kubernetes_secrets(
            postgres={"POSTGRES_PASSWORD": password},
            store={
                "RUBRICD_STORE": f"postgresql://rubricd:{password}@rubricd-postgres:5432/rubricd"
            },
        ),
    }


def _generate_certificate() -> tuple[str, str]:
    """Returns a self-signed certificate, which is not a CA, and its key, as PEM."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, TLS_NAME)])
    now = datetime.datetime.now(datetime.UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))  # for nodes whose clocks are behind
        .not_valid_after(now + datetime.timedelta(days=CERTIFICATE_DAYS))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    private_key = key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem).decode(), private_key.decode()


def _format_shell_exports(variables: Mapping[str, str]) -> str:
    return "".join(f"export {name}={shlex.quote(value)}\n" for name, value in variables.items())


def _format_kubernetes_secrets(**secrets_by_name: Mapping[str, str]) -> str:
    items = [
        {
            "apiVersion": "v1",
            "kind": "Secret",
            "metadata": {"name": f"rubricd-{name}"},
            "stringData": values,
        }
        for name, values in secrets_by_name.items()
    ]
    return json.dumps({"apiVersion": "v1", "kind": "List", "items": items}, indent=2) + "\n"


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
