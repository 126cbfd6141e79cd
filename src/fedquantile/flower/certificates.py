"""Keys, signatures and the coordinator's TLS certificate."""

import datetime
import hashlib
import ipaddress
from pathlib import Path
from typing import NamedTuple, TypeAlias

from cryptography import x509
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedquantile.disclosure.message import InvalidMessage
from fedquantile.errors import InputError
from fedquantile.files import read_bytes, write_atomic
from fedquantile.flower.environment import LOOPBACK

PrivateKey: TypeAlias = ec.EllipticCurvePrivateKey

VALID_DAYS = 730
MAX_KEY_BYTES = 2**16

_PEM = serialization.Encoding.PEM
_ECDSA = ec.ECDSA(hashes.SHA384())


class Certificates(NamedTuple):
    """In PEM. The authority's own key is not kept, so it can vouch for nothing else."""

    authority: bytes
    server: bytes
    server_key: bytes


def new_key() -> PrivateKey:
    return ec.generate_private_key(ec.SECP384R1())


def save_key(key: PrivateKey, path: Path) -> None:
    """In OpenSSH's format, which a SuperNode reads."""
    form = serialization.PrivateFormat.OpenSSH
    write_atomic(path, key.private_bytes(_PEM, form, serialization.NoEncryption()), private=True)


def load_key(path: Path) -> PrivateKey:
    data = read_bytes(path, MAX_KEY_BYTES)
    try:
        key = serialization.load_ssh_private_key(data, None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        key = None
    if not isinstance(key, ec.EllipticCurvePrivateKey):
        raise InputError(f"{path} is damaged. Run 'fedquantile live setup' for a new folder.")
    return key


def public_text(key: PrivateKey) -> str:
    return _text(key.public_key())


def check_public(text: str) -> None:
    """Refuse all but a P-384 key in the one spelling that `public_text` gives."""
    try:
        key = serialization.load_pem_public_key(text.encode())
    except (ValueError, UnsupportedAlgorithm):
        raise InvalidMessage("the public key is damaged") from None
    elliptic = isinstance(key, ec.EllipticCurvePublicKey)
    if not (elliptic and isinstance(key.curve, ec.SECP384R1) and _text(key) == text):
        raise InvalidMessage("the public key is not one that fedquantile made")


def expiry(certificate: str) -> datetime.datetime:
    try:
        parsed = x509.load_pem_x509_certificate(certificate.encode())
    except ValueError:
        raise InvalidMessage("the certificate is damaged") from None
    return parsed.not_valid_after_utc


def fingerprint(*parts: str) -> str:
    """128 bits of a hash, in groups that can be read out over the telephone."""
    digest = hashlib.sha256("\0".join(parts).encode()).hexdigest()
    return "-".join(digest[start : start + 4] for start in range(0, 32, 4))


def sign(key: PrivateKey, data: bytes) -> bytes:
    return bytes(key.sign(data, _ECDSA))


def is_signed(public: str, data: bytes, signature: bytes) -> bool:
    try:
        serialization.load_pem_public_key(public.encode()).verify(signature, data, _ECDSA)
    except InvalidSignature:
        return False
    return True


def issue(host: str) -> Certificates:
    """A new authority, and its one certificate: for `host`, and for the hops on loopback."""
    authority_key, server_key = new_key(), new_key()
    names = [_general_name(name) for name in dict.fromkeys((host, LOOPBACK, "localhost"))]
    authority = _draft(authority_key, authority_key)
    server = (
        _draft(server_key, authority_key)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    )
    form = serialization.PrivateFormat.PKCS8
    return Certificates(
        authority=authority.sign(authority_key, hashes.SHA384()).public_bytes(_PEM),
        server=server.sign(authority_key, hashes.SHA384()).public_bytes(_PEM),
        server_key=server_key.private_bytes(_PEM, form, serialization.NoEncryption()),
    )


def _text(key: ec.EllipticCurvePublicKey) -> str:
    return str(key.public_bytes(_PEM, serialization.PublicFormat.SubjectPublicKeyInfo).decode())


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _draft(subject: PrivateKey, issuer: PrivateKey) -> x509.CertificateBuilder:
    def name(role: str) -> x509.Name:
        return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, f"fedquantile {role}")])

    is_authority = subject is issuer
    now = datetime.datetime.now(datetime.UTC)
    usage = x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=is_authority,
        crl_sign=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )
    constraints = x509.BasicConstraints(ca=is_authority, path_length=0 if is_authority else None)
    subject_id = x509.SubjectKeyIdentifier.from_public_key(subject.public_key())
    issuer_id = x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key())
    return (
        x509.CertificateBuilder()
        .subject_name(name("authority" if is_authority else "coordinator"))
        .issuer_name(name("authority"))
        .public_key(subject.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - datetime.timedelta(days=1))
        .not_valid_after(now + datetime.timedelta(days=VALID_DAYS))
        .add_extension(constraints, critical=True)
        .add_extension(usage, critical=True)
        .add_extension(subject_id, critical=False)
        .add_extension(issuer_id, critical=False)
    )
