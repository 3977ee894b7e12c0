"""The certificate of the ext-proc port."""

import ssl
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import NameOID

from picker.errors import StartupError


class KeyPair(NamedTuple):
    key_pem: bytes
    certificate_pem: bytes


def read_key_pair(folder: Path) -> KeyPair:
    """Reads a mounted kubernetes.io/tls Secret."""
    key, certificate = folder / "tls.key", folder / "tls.crt"
    try:
        pair = KeyPair(key.read_bytes(), certificate.read_bytes())
        # grpcio would report a bad pair only as a failure to bind.
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except ssl.SSLError:
        raise StartupError(f"{certificate} and {key} are not a PEM certificate and its key") from None
    except OSError as error:
        raise StartupError(f"cannot read {error.filename}: {error.strerror}") from None
    return pair


def self_signed_key_pair() -> KeyPair:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "tokenway")])
    now = datetime.now(UTC)
    certificate = (
        x509.CertificateBuilder()
        .subject_name(name)
        .issuer_name(name)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(hours=1))
        .not_valid_after(now + timedelta(days=3650))
        .sign(key, hashes.SHA256())
    )
    pem = serialization.Encoding.PEM
    key_pem = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return KeyPair(key_pem, certificate.public_bytes(pem))
