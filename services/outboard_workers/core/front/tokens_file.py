"""Reads the file of ``--tokens``. No message quotes a value that could be a secret."""

from typing import Any

from outboard_workers.core.common.settings_files import check_settings_size, parse_toml
from outboard_workers.core.front.identity import Identity, Role, digest_of

MAX_NAME_LENGTH = 64  # Limit: Characters in a token's name or prefix (INVALID_ARGUMENT)
_ROLES = {str(role): role for role in (Role.ADMIN, Role.USER, Role.INFERENCE)}
#: With the least value of each.
_LIMITS = {"max_leases": 0, "max_jobs": 0, "max_requests": 1}
_KEYS = ("name", "token", "role", "prefix", *_LIMITS)


def parse_tokens(content: bytes) -> list[Identity]:
    """Any mistake is a ValueError, since a key that was passed over could be a restriction."""
    check_settings_size(len(content))
    if not content.strip():  # As it is for a moment while some programs write it.
        raise ValueError("it is empty; to list no tokens, write 'tokens = []'")
    try:
        document = parse_toml(content)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    entries = document.pop("tokens", [])
    if document or not (isinstance(entries, list) and all(type(e) is dict for e in entries)):
        raise ValueError("it takes only tables that each start with the line [[tokens]]")
    identities = []
    for number, entry in enumerate(entries, 1):
        try:
            identities.append(_identity(entry))
        except ValueError as error:
            raise ValueError(f"[[tokens]] number {number}: {error}") from None
    return identities


def _identity(entry: dict[str, Any]) -> Identity:
    if unknown := sorted(entry.keys() - _KEYS):
        raise ValueError(f"there is no key {unknown[0][:24]!r}; the keys are {', '.join(_KEYS)}")
    name, token, role = (_text(entry, key).strip() for key in ("name", "token", "role"))
    prefix = _text(entry, "prefix") if "prefix" in entry else ""
    if not (name and token):
        raise ValueError(f"its {'token' if name else 'name'} is empty")
    if role.lower() not in _ROLES:
        raise ValueError(f"its role must be one of {', '.join(map(repr, _ROLES))}")
    for key, text in (("name", name), ("prefix", prefix)):
        if len(text) > MAX_NAME_LENGTH or not text.isprintable():
            raise ValueError(f"its {key} may have at most {MAX_NAME_LENGTH} printable characters")
    if "*" in prefix or prefix != prefix.strip():
        raise ValueError("its prefix is how names start, with no '*' and no space around it")
    limits = {key: entry[key] for key in _LIMITS if key in entry}
    for key, value in limits.items():
        if type(value) is not int or value < _LIMITS[key]:
            raise ValueError(
                f"its {key} must be a whole number from {_LIMITS[key]} up; for no limit, leave it "
                "out"
            )
    return Identity(name, _ROLES[role.lower()], prefix, digest=digest_of(token), **limits)


def _text(entry: dict[str, Any], key: str) -> str:
    if key not in entry:
        raise ValueError(f"it has no {key}")
    if not isinstance(value := entry[key], str):
        raise ValueError(f"its {key} must be text, in quotes")
    return value
