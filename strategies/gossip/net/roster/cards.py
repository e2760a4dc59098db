"""A site's key, which stays at home, and its card, which it mails to the others."""

import datetime
import os
import re
import stat
import sys
import unicodedata
import uuid
from base64 import b64decode
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from litflock.common.atomic import write_text
from litflock.common.errors import UsageError
from litflock.common.formats import check_version
from litflock.common.text import read_text

CARD_VERSION = 1
#: Every certificate is made out to this name, so that no host name has to match.
TLS_NAME = "litflock"
_MOST_FILE_BYTES = 2**16
_MOST_NAME_BYTES = 64
_PEM = serialization.Encoding.PEM
# Mail programs turn dashes, wrap lines and quote them.
_BLOCK = r"BEGIN\s+{0}[-–—]+(.*?)[-–—]+END\s+{0}"
_FIELD = re.compile(r"^[\s>]*(name|address|format_version)[^\S\n]*[:=](.*)$", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class Card:
    name: str
    #: HOST:PORT, or None for a site that only dials out.
    address: str | None
    certificate: x509.Certificate

    @property
    def fingerprint(self) -> str:
        """The start of the certificate's SHA-256, by which two people can compare a card over the telephone."""
        return self.certificate.fingerprint(hashes.SHA256())[:16].hex("-", 2)

    @property
    def pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    def why_not_valid(self) -> str | None:
        now, certificate = datetime.datetime.now(datetime.timezone.utc), self.certificate
        if now > certificate.not_valid_after_utc:
            return (
                f"the card of {self.name} expired on {certificate.not_valid_after_utc:%Y-%m-%d}. "
                f"{self.name} must run `litflock keygen` again, and mail its new card"
            )
        if now < certificate.not_valid_before_utc:
            start = certificate.not_valid_before_utc
            return f"the card of {self.name} is not valid before {start:%Y-%m-%d}. Check the clocks"
        return None

    def text(self) -> str:
        address = f"address: {self.address}\n" if self.address else ""
        head = f"# A litflock card. It holds no secret.\nformat_version: {CARD_VERSION}\nname: {self.name}\n"
        return head + address + self.pem.decode()


@dataclass(frozen=True)
class Key:
    #: Without the address, which only the roster's copy has.
    card: Card
    pem: bytes

    def __repr__(self) -> str:
        return f"Key({self.card.name!r})"


def new_key(name: str, days: float = 730) -> Key:
    name, secret = checked_name(name), ec.generate_private_key(ec.SECP256R1())
    # Of two trusted certificates with one subject, TLS would try only the first.
    parts = (NameOID.COMMON_NAME, name), (NameOID.SERIAL_NUMBER, uuid.uuid4().hex)
    subject = x509.Name([x509.NameAttribute(*part) for part in parts])
    end = (now := datetime.datetime.now(datetime.timezone.utc)) + datetime.timedelta(days=days)
    uses = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH])
    certificate = (
        x509.CertificateBuilder(subject, subject, secret.public_key(), x509.random_serial_number())
        .not_valid_before(min(now, end) - datetime.timedelta(days=1))
        .not_valid_after(end)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(TLS_NAME)]), critical=False)
        .add_extension(uses, critical=False)
        .sign(secret, hashes.SHA256())
    )
    pem = secret.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return Key(Card(name, None, certificate), pem)


def write_site(
    name: str, address: str | None = None, folder: str | os.PathLike[str] = ".", days: float = 730
) -> tuple[Path, Path]:
    """Write NAME.key and NAME.card, and return their paths. Neither may exist yet."""
    key = new_key(name, days)
    card = Card(key.card.name, address and checked_address(address, "The address"), key.card.certificate)
    files = Path(folder).expanduser() / f"{card.name}.key", Path(folder).expanduser() / f"{card.name}.card"
    if taken := [file for file in files if file.exists()]:
        raise UsageError(f"{taken[0]} exists already. To replace the site's key, move its key and its card away first.")
    write_text(
        files[0], f"# The litflock key of {card.name}. Never send it.\n{(key.pem + card.pem).decode()}", private=True
    )
    write_text(files[1], card.text())
    return files


def read_card(file: Path) -> Card:
    text = read_text(file, "card", _MOST_FILE_BYTES)
    if "PRIVATE KEY" in text:
        raise UsageError(f"{file} is a key, and no card. If it has left its site, that site must make a new one.")
    card = _card_in(text, file)
    fields = {name.lower(): value.strip().strip("\"'") for name, value in _FIELD.findall(text)}
    check_version({"format_version": CARD_VERSION, **fields}, f"card {file}", version=CARD_VERSION)
    if unicodedata.normalize("NFC", fields.get("name", card.name)) != card.name:
        raise UsageError(f"The card {file} says {fields['name']!r}, but its certificate is that of {card.name!r}.")
    address = fields.get("address")
    return Card(card.name, checked_address(address, f"The address in {file}") if address else None, card.certificate)


def read_key(path: str | os.PathLike[str]) -> Key:
    file = Path(path).expanduser()
    text = read_text(file, "key", _MOST_FILE_BYTES)
    if "PRIVATE KEY" not in text:
        raise UsageError(f"{file} is no key. Pass the NAME.key that `litflock keygen` wrote at this site.")
    if sys.platform != "win32" and file.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise UsageError(f"Other users can read or change the key {file}. Run: chmod 600 {file}")
    card = _card_in(text, file)
    try:
        secret = serialization.load_der_private_key(_block("PRIVATE KEY", text), None)
    except (ValueError, TypeError, UnsupportedAlgorithm):
        secret = None
    if secret is None or secret.public_key() != card.certificate.public_key():
        raise UsageError(f"The key {file} is damaged. Restore it, or make a new one with `litflock keygen`.")
    return Key(card, secret.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))


def checked_name(name: str) -> str:
    name = unicodedata.normalize("NFC", name)
    is_file_name = name == name.strip() and not name.startswith(".") and not set(name) & set("/\\")
    if not (is_file_name and name.isprintable() and 0 < len(name.encode()) <= _MOST_NAME_BYTES):
        raise UsageError(
            f"{name!r} cannot be a site's name. Use up to {_MOST_NAME_BYTES} bytes of text that can be a file's name."
        )
    return name


def checked_address(address: str, what: str) -> str:
    found = re.fullmatch(r"(\[[0-9A-Fa-f:.]+\]|[A-Za-z0-9_.-]+):([0-9]{1,5})", str(address))
    if not (found and 0 < int(found[2]) < 2**16):
        raise UsageError(f"{what} must be HOST:PORT, such as oslo.example.org:7443, and not {address!r}.")
    return f"{found[1]}:{int(found[2])}"


def _block(kind: str, text: str) -> bytes:
    found = re.search(_BLOCK.format(kind), text, re.DOTALL)
    return b64decode(found[1].encode("ascii", "ignore")) if found else b""


def _card_in(text: str, file: Path) -> Card:
    try:
        certificate = x509.load_der_x509_certificate(_block("CERTIFICATE", text))
        (name,) = certificate.subject.get_attributes_for_oid(NameOID.COMMON_NAME)
        certificate.verify_directly_issued_by(certificate)
        return Card(checked_name(str(name.value)), None, certificate)
    except Exception:
        raise UsageError(f"{file} has no whole certificate of `litflock keygen`. Get the file again.") from None
