"""Asks a server that a test has started, and keeps its cookies."""

import re
import urllib.error
import urllib.parse
import urllib.request

from tests.support.processes import wait_for


def url_printed_by(process):
    process.wait_for_log("http://127.0.0.1")
    return wait_for(lambda: re.search(r"http://127\S+(?=\n)", process.log))[0]


class Client:
    def __init__(self, **headers):
        handlers = urllib.request.ProxyHandler({}), urllib.request.HTTPCookieProcessor()
        self._opener, self._headers = urllib.request.build_opener(*handlers), headers

    def ask(self, url, form=None):
        request = urllib.request.Request(url, form and urllib.parse.urlencode(form).encode(), self._headers)
        try:
            response = self._opener.open(request, timeout=60)
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()
