"""A stock Firefox, headless, under Selenium.

Playwright can start it over WebDriver BiDi, but opens each page with a command that the ESR lacks.
"""

import os
import socket
import tempfile
from contextlib import contextmanager

from lab import PATIENCE_MS
from programs import program
from selenium import webdriver

QUIET = {
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.region.network.url": "",
    "browser.region.update.enabled": False,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "media.peerconnection.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "network.dns.disabled": True,
    "network.dns.disablePrefetch": True,
    "network.prefetch-next": False,
    "network.trr.mode": 5,  # no DNS over HTTPS
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.server": "",
    "toolkit.telemetry.unified": False,
}


def _through_proxy(port):
    """Firefox sends everything but loopback there, and never goes round it."""
    settings = {"type": 1, "allow_bypass": False, "failover_direct": False}
    for scheme in ("http", "ssl"):
        settings |= {scheme: "127.0.0.1", f"{scheme}_port": port}
    return {f"network.proxy.{name}": value for name, value in settings.items()}


@contextmanager
def open_firefox(*, width=1200, height=1200):
    """The driver of a Firefox that can reach only loopback and `file:` URLs.

    Its `find_element` waits for the element to appear.
    """
    options = webdriver.FirefoxOptions()
    options.binary_location = program("firefox-esr", "firefox")
    options.add_argument("--headless")
    options.enable_bidi = True
    with (
        socket.create_server(("127.0.0.1", 0)) as dead_end,  # it never accepts
        tempfile.TemporaryDirectory() as home,
    ):
        for name, value in (QUIET | _through_proxy(dead_end.getsockname()[1])).items():
            options.set_preference(name, value)
        # Given a driver, Selenium neither fetches one nor sends statistics.
        service = webdriver.FirefoxService(
            program("geckodriver"),
            # Without the second, a released Firefox ignores our server of remote settings.
            env=os.environ | {"HOME": home, "MOZ_REMOTE_SETTINGS_DEVTOOLS": "1"},
        )
        with webdriver.Firefox(options, service) as driver:
            driver.implicitly_wait(PATIENCE_MS / 2000)
            driver.browsing_context.set_viewport(
                context=driver.current_window_handle, viewport={"width": width, "height": height}
            )
            yield driver
