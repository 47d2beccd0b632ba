"""SCRAM-SHA-256 (RFC 5802 and 7677), from both ends.

The libraries for it reject the empty user name that libpq sends, so it is built here on hashlib.
"""

import hashlib
import hmac
import secrets
import stringprep
import unicodedata
from base64 import b64decode, b64encode
from collections.abc import Generator
from typing import NamedTuple, Self

MECHANISM = b"SCRAM-SHA-256"
WITH_BINDING = b"SCRAM-SHA-256-PLUS"
_ITERATIONS = 4096

Conversation = Generator[bytes, bytes, bytes]
"""Yields what to send, and is sent the reply. It raises `ValueError` if the other end is not believed."""


class Keys(NamedTuple):
    salt: bytes
    client: bytes
    server: bytes

    @classmethod
    def of(cls, password: bytes, salt: bytes | None = None, iterations: int = _ITERATIONS) -> Self:
        salt = salt or secrets.token_bytes(16)
        salted = hashlib.pbkdf2_hmac("sha256", _normalized(password), salt, iterations)
        return cls(salt, _sign(salted, b"Client Key"), _sign(salted, b"Server Key"))

    def proof(self, transcript: bytes) -> bytes:
        signature = _sign(hashlib.sha256(self.client).digest(), transcript)
        return b64encode(bytes(one ^ other for one, other in zip(self.client, signature, strict=True)))

    def verification(self, transcript: bytes) -> bytes:
        return b"v=" + b64encode(_sign(self.server, transcript))


def _sign(key: bytes, text: bytes) -> bytes:
    return hmac.digest(key, text, "sha256")


def _normalized(password: bytes) -> bytes:
    """SASLprep's mapping. Like Postgres, it leaves a password that it cannot map as it is."""
    try:
        text = password.decode()
    except UnicodeDecodeError:
        return password
    kept = (
        " " if stringprep.in_table_c12(each) else each for each in text if not stringprep.in_table_b1(each)
    )
    mapped = unicodedata.normalize("NFKC", "".join(kept))
    is_prohibited = any(
        stringprep.in_table_a1(each) or unicodedata.category(each)[0] == "C" for each in mapped
    )
    return password if is_prohibited else mapped.encode()


def _attribute(text: bytes, name: bytes) -> bytes:
    [value] = [each[2:] for each in text.split(b",") if each.startswith(name + b"=")]
    return value


def _nonce() -> bytes:
    return b64encode(secrets.token_bytes(18))


def as_server(keys: Keys, first: bytes) -> Conversation:
    """Returns the last message, once the client has proved that it knows the password."""
    binding, identity, bare = first.split(b",", 2)
    if binding not in (b"n", b"y") or identity:
        raise ValueError("channel binding and authorization identities are not offered")
    nonce = _attribute(bare, b"r") + _nonce()
    challenge = b"r=%b,s=%b,i=%d" % (nonce, b64encode(keys.salt), _ITERATIONS)
    final, _, proof = (yield challenge).rpartition(b",p=")
    transcript = b",".join([bare, challenge, final])
    is_this_login = (_attribute(final, b"r"), _attribute(final, b"c")) == (nonce, b64encode(binding + b",,"))
    if not (is_this_login and hmac.compare_digest(proof, keys.proof(transcript))):
        raise ValueError("the password is wrong")
    return keys.verification(transcript)


def as_client(password: bytes, certificate_hash: bytes | None) -> Conversation:
    """With the hash of the server's certificate, the login holds only on this TLS connection."""
    header = b"p=tls-server-end-point,," if certificate_hash else b"n,,"
    bare = b"n=,r=" + (own_nonce := _nonce())
    challenge = yield header + bare
    if not (nonce := _attribute(challenge, b"r")).startswith(own_nonce):
        raise ValueError("the server's nonce is not ours")
    keys = Keys.of(password, b64decode(_attribute(challenge, b"s")), int(_attribute(challenge, b"i")))
    final = b"c=%b,r=%b" % (b64encode(header + (certificate_hash or b"")), nonce)
    transcript = b",".join([bare, challenge, final])
    verification = yield final + b",p=" + keys.proof(transcript)
    if not hmac.compare_digest(verification, keys.verification(transcript)):
        raise ValueError("the server does not know the password")
    return b""
