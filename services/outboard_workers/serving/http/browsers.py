"""Keeps web pages from calling a worker that has no token.

A page can send a simple request to any address, and the browser then says where it came from. A
page can also point its own name at this machine (DNS rebinding), and the browser then sends that
name as the host.
"""

import re
from collections.abc import Mapping
from ipaddress import ip_address

from outboard.errors import PermissionDeniedError

#: Names that public DNS cannot give to a page: those of containers, pods and private networks.
_PRIVATE_NAME = re.compile(r"[^.]+|.+\.(svc|local|internal)")
_HOST = re.compile(r"\[([^]]+)\](?::\d*)?|([^:]*?)\.?(?::\d*)?")


class BrowserGuard:
    def __init__(self, hosts: str) -> None:
        self._hosts = {"localhost", *(name.strip().lower() for name in hosts.split(",") if name)}

    def check(self, headers: Mapping[str, str], local_address: str) -> None:
        if _may_be_from_page(headers):
            raise PermissionDeniedError("a worker with no token takes no request from a web page")
        host = headers.get("host", "localhost").lower()
        name = parts[1] or parts[2] if (parts := _HOST.fullmatch(host)) else ""
        if name in self._hosts or name.endswith(".localhost") or _is_address(name):
            return
        if _is_loopback(local_address) or not _PRIVATE_NAME.fullmatch(name):
            raise PermissionDeniedError(
                f"a worker with no token does not answer to the name {host!r}, which a web page "
                "could own; call it by its address, or list the name in --http-hosts"
            )


def _may_be_from_page(headers: Mapping[str, str]) -> bool:
    if headers.keys() & {"origin", "referer"}:
        return True
    if site := headers.get("sec-fetch-site"):
        return site != "none"  # That is an address that the user typed.
    # Browsers send that header only to HTTPS and to the usual names of loopback, and a page may
    # leave out the referrer of a GET. PowerShell also says "Mozilla", but names no language.
    return headers.get("user-agent", "").startswith("Mozilla/") and "accept-language" in headers


def _is_address(text: str) -> bool:
    try:
        ip_address(text)
    except ValueError:
        return False
    return True


def _is_loopback(address: str) -> bool:
    return ip_address(address.removeprefix("::ffff:")).is_loopback
