"""Chromium, which can reach nothing but loopback."""

import contextlib

from selenium import webdriver
from selenium.common.exceptions import WebDriverException
from selenium.webdriver.common.by import By

from tests.support.processes import free_port, wait_for
from tests.support.servers import find

_FLAGS = [
    "--headless=new",
    "--no-sandbox",  # It refuses to run as root otherwise.
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


class Browser(webdriver.Chrome):
    def __init__(self):
        options, remedy = webdriver.ChromeOptions(), "apt-get install chromium chromium-driver"
        options.binary_location = str(find("chromium", remedy))
        for flag in _FLAGS:
            options.add_argument(flag)
        super().__init__(options, webdriver.ChromeService(str(find("chromedriver", remedy)), free_port()))

    def emulate(self, width, scheme):
        size = {"width": width, "height": 800, "deviceScaleFactor": 1, "mobile": False}
        self.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        self.execute_cdp_cmd(
            "Emulation.setEmulatedMedia", {"features": [{"name": "prefers-color-scheme", "value": scheme}]}
        )

    def keys(self, *keys):
        webdriver.ActionChains(self).send_keys(*keys).perform()

    def field(self, name):
        return self.find_element(By.NAME, name)

    def tab_to(self, label):
        """Reach a link or a button by keyboard alone."""
        for _ in range(60):
            if self.focused_label() == label:
                return
            self.keys(webdriver.Keys.TAB)
        raise AssertionError(f"the keyboard does not reach {label}")

    def focused_label(self):
        return self.execute_script("return document.activeElement.textContent")

    def wait_for_text(self, *texts):
        def shows_them():
            with contextlib.suppress(WebDriverException):  # The page is being replaced.
                shown = self.execute_script("return document.readyState == 'complete' ? document.body.innerText : ''")
                return all(text in " ".join(shown.split()) for text in texts)
            return False

        wait_for(shows_them, f"the page to show {texts}")
