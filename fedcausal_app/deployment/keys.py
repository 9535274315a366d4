"""The federation's certificate authority, the server's certificate, and the sites' keys."""

import hashlib
import ipaddress
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID

from fedcausal_app.errors import InputError
from fedcausal_app.stored.files import decode_text

PrivateKey = ec.EllipticCurvePrivateKey
_AUTHORITY_DAYS = 3650
_SERVER_DAYS = 825


def new_key() -> PrivateKey:
    """Return a new ECDSA key on P-384, a curve that Flower's node authentication takes."""
    return ec.generate_private_key(ec.SECP384R1())


def pem(item: PrivateKey | ec.EllipticCurvePublicKey | x509.Certificate) -> bytes:
    """Serialise a key or a certificate as PEM, with no passphrase."""
    if isinstance(item, ec.EllipticCurvePublicKey):
        return item.public_bytes(forms.Encoding.PEM, forms.PublicFormat.SubjectPublicKeyInfo)
    if isinstance(item, x509.Certificate):
        return item.public_bytes(forms.Encoding.PEM)
    return item.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())


def openssh(key: PrivateKey | ec.EllipticCurvePublicKey) -> bytes:
    """Serialise a key in OpenSSH's format, in which a SuperNode reads it."""
    if isinstance(key, ec.EllipticCurvePublicKey):
        return key.public_bytes(forms.Encoding.OpenSSH, forms.PublicFormat.OpenSSH) + b"\n"
    return key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.OpenSSH, forms.NoEncryption())


def read_public_key(path: Path) -> ec.EllipticCurvePublicKey:
    """Read a site's public key from an OpenSSH file, or raise `InputError`."""
    text, key = "", None
    with suppress(ValueError, UnsupportedAlgorithm):
        text = decode_text(path.read_bytes()).strip()
        key = forms.load_ssh_public_key(text.encode())
    if "PRIVATE KEY" in text:
        raise InputError(f"{path} is a private key, which stays at its site. Give the .pub.")
    if not isinstance(key, ec.EllipticCurvePublicKey):
        raise InputError(f"{path} is no ECDSA public key. Make one with `fedcausal deploy keygen`.")
    return key


def read_private_key(path: Path) -> PrivateKey:
    """Read a site's private key from an OpenSSH file, or raise `InputError`."""
    with suppress(OSError, TypeError, ValueError, UnsupportedAlgorithm):
        if isinstance(key := forms.load_ssh_private_key(path.read_bytes(), None), PrivateKey):
            return key
    raise InputError(
        f"{path} is no ECDSA key without a passphrase. Put the site's key there, or correct "
        "'key' in the profile."
    )


def authority_certificate(key: PrivateKey) -> x509.Certificate:
    """Return the self-signed certificate of a new certificate authority."""
    name = x509.Name.from_rfc4514_string("CN=fedcausal authority")
    # Only key_cert_sign and crl_sign are set.
    usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    return (
        _builder(name, key, _AUTHORITY_DAYS)
        .issuer_name(name)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(key, hashes.SHA384())
    )


def server_certificate(
    key: PrivateKey, host: str, authority: x509.Certificate, authority_key: PrivateKey
) -> x509.Certificate:
    """Return a TLS certificate for `host` and loopback, signed by the authority."""
    names = [_subject(name) for name in dict.fromkeys([host, "127.0.0.1"])]
    issuer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority_key.public_key())
    return (
        _builder(x509.Name.from_rfc4514_string("CN=fedcausal server"), key, _SERVER_DAYS)
        .issuer_name(authority.subject)
        .add_extension(x509.SubjectAlternativeName(names), critical=False)
        .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
        .add_extension(issuer, critical=False)
        .sign(authority_key, hashes.SHA384())
    )


def days_left(path: Path) -> int:
    """Return the days until a certificate expires. Raises `InputError` if it is unreadable."""
    try:
        certificate = x509.load_pem_x509_certificate(path.read_bytes())
    except (OSError, ValueError):
        raise InputError(f"{path} is no certificate. Copy it from the bundle again.") from None
    return (certificate.not_valid_after_utc - datetime.now(UTC)).days


def _subject(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(subject: x509.Name, key: PrivateKey, days: int) -> x509.CertificateBuilder:
    now = datetime.now(UTC)
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - timedelta(days=1))  # for clocks that lag
        .not_valid_after(now + timedelta(days=days))
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def fingerprint(key: ec.EllipticCurvePublicKey) -> str:
    """A hash that names a public key."""
    return hashlib.sha256(pem(key)).hexdigest()
