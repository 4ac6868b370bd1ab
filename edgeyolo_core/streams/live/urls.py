"""Parse a stream's URL, whose password may contain unescaped characters."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from edgeyolo_core.common.credentials import redact_credentials
from edgeyolo_core.common.errors import UserError

URL_PATTERN = re.compile(r"[a-z][a-z0-9+]*://", re.IGNORECASE)

_DOTTED_HOST = r"(?:[\w-]+(?:\.[\w-]+)+|localhost|\[[\w:.%]+\])"
# What is evidently a host, and not a part of a password.
_HOST = rf"(?:{_DOTTED_HOST}(?::\d+)?|[\w-]+:\d+)(?:[/?]|$)"
# A host and port, so that any later "@" is in the path or in a query parameter.
_LEADING_HOST = rf"{_DOTTED_HOST}:\d+/|[\w.-]+:\d+[/?][^@]*="
# The user information ends at the first "@" before an evident host, or else at the last "@".
_USER_INFORMATION = re.compile(rf"(?!{_LEADING_HOST})([^/]*:.*?(?=@{_HOST})|[^/:]*:.*|[^/?]*)@")


@dataclass(frozen=True)
class StreamUrl:
    """A URL, with its user name and password unescaped and separated from the rest."""

    name: str
    """The URL as it was given, without credentials."""
    scheme: str
    location: str = field(repr=False)
    """The host, port, path and query."""
    user: str = field(repr=False)
    password: str = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> StreamUrl:
        """Parse `text`, which matches `URL_PATTERN`. Raise `UserError` if its host or port is invalid."""
        scheme, _, location = text.partition("://")
        user = password = ""
        if match := _USER_INFORMATION.match(location):
            user, _, password = match[1].partition(":")
            location = location[match.end() :]
        name = redact_credentials(text)
        scheme = scheme.lower()
        if not _has_valid_authority(location, is_host_optional=scheme == "udp"):
            raise UserError(f"{name} has no valid host and port. Write it as in {scheme}://HOST:PORT/PATH.")
        return cls(name, scheme, location, unquote(user), unquote(password))

    def format_url(self, *, has_user_information: bool = True) -> str:
        """Return the escaped URL, for a library to open. It contains credentials."""
        user_information = f"{quote(self.user, '')}:{quote(self.password, '')}@"
        if not (has_user_information and (self.user or self.password)):
            user_information = ""
        # A stream has no fragment, so "#" is part of a value in the query.
        location = quote(self.location, safe="!$%&'()*+,/:;=?@[]", errors="surrogateescape")
        return f"{self.scheme}://{user_information}{location}"


def _has_valid_authority(location: str, is_host_optional: bool) -> bool:
    try:
        parts = urlsplit(f"//{location}")
        return bool(parts.port if is_host_optional else parts.port != 0 and parts.hostname)
    except ValueError:
        return False
