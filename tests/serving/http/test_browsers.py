import pytest

from outboard_workers.serving.http.browsers import BrowserGuard
from tests.support import fails

GUARD = BrowserGuard("Models.example.com, other.test")
LOOPBACK, POD = "127.0.0.1", "10.0.0.7"
BROWSER = {"user-agent": "Mozilla/5.0 (X11; Linux x86_64)", "accept-language": "en"}


@pytest.mark.parametrize(
    ("host", "address"),
    [
        *(
            (h, LOOPBACK)
            for h in ("localhost:1", "127.0.0.1", "[::1]:1", "a.localhost", "LOCALHOST.")
        ),
        *((h, POD) for h in ("pytorch:8701", "a.ns.svc:1", "a.ns.svc.cluster.local", "10.0.0.7:1")),
        ("models.example.com:443", LOOPBACK),
        ("other.test", POD),
    ],
)
def test_a_name_that_no_page_can_own_is_answered(host, address):
    GUARD.check({"host": host, "sec-fetch-mode": "cors"}, address)  # Node's fetch sends that.


@pytest.mark.parametrize("address", [LOOPBACK, "::1", "::ffff:127.0.0.1", POD])
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "null"},
        {"origin": "http://localhost:3000"},
        {"referer": "http://page.test/"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-origin"},
        {"host": "0.0.0.0:8701", **BROWSER},
        {"host": "other.test", **BROWSER},
        *(
            {"host": h}
            for h in ("page.test:1", "localhost.page.test", "127.0.0.1.page.test", "a:b:c")
        ),
    ],
)
def test_a_web_page_is_refused(headers, address):
    with fails("PERMISSION_DENIED"):
        GUARD.check({"host": "localhost", **headers}, address)


def test_the_address_bar_and_powershell_are_answered():
    GUARD.check({**BROWSER, "sec-fetch-site": "none"}, LOOPBACK)
    GUARD.check({"user-agent": "Mozilla/5.0 (Windows NT 10.0) PowerShell/7.4"}, LOOPBACK)


def test_on_loopback_a_private_networks_name_is_refused():
    with fails("PERMISSION_DENIED", "--http-hosts"):
        GUARD.check({"host": "printer.local"}, LOOPBACK)
