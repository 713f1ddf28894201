"""Make and read a pilot's keys: one folder for the coordinator, and one for each hospital."""

import ipaddress
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    PublicFormat,
)
from pydantic import TypeAdapter

from secondsite.errors import InputError, require_range
from secondsite.storage.writing import require_writable, write_files

COORDINATOR, LOOPBACK = "coordinator", "127.0.0.1"
SETTINGS, AUTHORITY, CERTIFICATE, KEY = "consortium.json", "ca.crt", "link.crt", "private.key"
LOG = "flower.log"
VALID_FOR = timedelta(days=730)


@dataclass(frozen=True)
class Consortium:
    """The coordinator's address and the hospitals' names, as stored in a folder of keys."""

    host: str
    port: int
    hospitals: tuple[str, ...]  # all of them for the coordinator; none in a hospital's folder


def make_keys(folder: Path, hospitals: Sequence[str], host: str, port: int) -> None:
    """Write the folders of keys and certificates for the coordinator and for each hospital.

    The certificate authority's own key is not kept, so nobody can sign another certificate.
    """
    require_range("port", port, 1, 65535)
    _require_names(hospitals)
    require_writable(folder)
    if folder.exists() and any(folder.iterdir()):
        raise InputError(f"{folder} is not empty, and keys are never replaced. Choose another.")
    authority, certificate, key = _certificates(host)
    hub = folder / COORDINATOR
    files = {hub / CERTIFICATE: certificate, hub / KEY: key}
    for name in hospitals:
        private = ec.generate_private_key(ec.SECP384R1())
        public = private.public_key().public_bytes(Encoding.OpenSSH, PublicFormat.OpenSSH)
        secret = private.private_bytes(Encoding.PEM, PrivateFormat.OpenSSH, NoEncryption())
        files |= {public_key(hub, name): public, folder / name / KEY: secret}
    folder.mkdir(parents=True, exist_ok=True)
    for name in (COORDINATOR, *hospitals):
        (folder / name).mkdir(0o700)
        known = Consortium(host, port, tuple(hospitals) if name == COORDINATOR else ())
        files[folder / name / AUTHORITY] = authority
        files[folder / name / SETTINGS] = json.dumps(asdict(known), indent=2).encode()
    write_files(files)
    for path in folder.glob(f"*/{KEY}"):
        path.chmod(0o600)


def public_key(folder: Path, hospital: str) -> Path:
    return folder / "hospitals" / f"{hospital}.pub"


def read_keys(folder: Path, *, coordinator: bool) -> Consortium:
    """Read the settings in a folder of keys, which must be complete and of the right kind."""
    whose = "the coordinator's" if coordinator else "a hospital's"
    wrong = InputError(
        f"{folder} is not {whose} folder of keys. `secondsite federate keys` makes one."
    )
    try:
        found = TypeAdapter(Consortium).validate_json((folder / SETTINGS).read_bytes())
    except (OSError, ValueError):
        raise wrong from None
    needed = [AUTHORITY, KEY, CERTIFICATE] if coordinator else [AUTHORITY, KEY]
    if bool(found.hospitals) != coordinator or not all((folder / n).is_file() for n in needed):
        raise wrong
    return found


def damaged(folder: Path, cause: Exception) -> InputError:
    return InputError(
        f"A key or certificate in {folder} cannot be used ({cause}). Restore the folder, or have "
        "`secondsite federate keys` make new ones."
    )


def _require_names(hospitals: Sequence[str]) -> None:
    """Refuse a hospital's name if it is repeated or cannot safely name a folder."""
    taken = {COORDINATOR}
    for name in hospitals:
        if not re.fullmatch(r"\w[\w .-]{0,63}", name) or name.casefold() in taken:
            raise InputError(
                f"A hospital cannot be called {name!r}. Give each a name of its own, of letters, "
                "digits, spaces and hyphens."
            )
        taken.add(name.casefold())


def _certificates(host: str) -> tuple[bytes, bytes, bytes]:
    """Return the authority's certificate, the SuperLink's certificate and its key, as PEM."""
    signer, key = (ec.generate_private_key(ec.SECP384R1()) for _ in range(2))
    issuer, now = x509.Name.from_rfc4514_string("CN=secondsite pilot"), datetime.now(UTC)

    def signed(
        subject: x509.Name, owner: ec.EllipticCurvePrivateKey, *extensions: x509.ExtensionType
    ) -> bytes:
        public, serial = owner.public_key(), x509.random_serial_number()
        draft = x509.CertificateBuilder(
            issuer, subject, public, serial, now - timedelta(1), now + VALID_FOR
        )
        draft = draft.add_extension(x509.BasicConstraints(owner is signer, None), critical=True)
        known = x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())
        for extension in (x509.SubjectKeyIdentifier.from_public_key(public), known, *extensions):
            draft = draft.add_extension(extension, critical=False)
        return draft.sign(signer, hashes.SHA384()).public_bytes(Encoding.PEM)

    signs_certificates = x509.KeyUsage(*(place == 5 for place in range(9)))  # key_cert_sign
    addresses = x509.SubjectAlternativeName({_address(host), _address(LOOPBACK)})
    return (
        signed(issuer, signer, signs_certificates),
        signed(x509.Name.from_rfc4514_string("CN=secondsite coordinator"), key, addresses),
        key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()),
    )


def _address(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.IPv4Address(host))
    except ValueError:
        if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9.-]*[A-Za-z0-9])?", host):
            raise InputError(
                f"--host {host} is no host name or IPv4 address. Give it with no port or prefix."
            ) from None
        return x509.DNSName(host)
