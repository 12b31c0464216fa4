"""Uses the dashboard in this process as a browser would, by following links and submitting forms."""

from html.parser import HTMLParser
from urllib.parse import urlencode

from celery_dblock.web import create_app


class Page(HTMLParser):
    def __init__(self, response):
        super().__init__()
        self.status, self.headers, self.source = response.status_code, response.headers, response.text
        self.tags, self.links, self.fields = [], [], {}
        self.buttons = {}
        """By its label, each has its form's address and the field that it adds, if any."""
        self._words, self._form, self._open = [], None, None
        self.feed(self.source)
        self.text = " ".join("".join(self._words).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, given := dict(attributes)))
        self._words.append(" " if tag in ("td", "dd", "div", "li") else "")
        if tag == "form":
            self._form = given["action"]
        elif tag == "input" and "name" in given:
            self.fields[given["name"]] = given["value"]
        elif tag in ("a", "button", "textarea"):
            self._open = given, len(self._words)

    def handle_endtag(self, tag):
        if tag not in ("a", "button", "textarea"):
            self._words.append(" " if tag == "div" else "")
            return
        given, label = self._open[0], "".join(self._words[self._open[1] :])
        if tag == "a":
            self.links.append((label, given["href"]))
        elif tag == "textarea":
            self.fields[given["name"]] = label
        else:
            self.buttons.setdefault(label, (self._form, {given["name"]: given["value"]} if "name" in given else {}))

    def handle_data(self, data):
        self._words.append(data)


class Visitor:
    def __init__(self, app, level="write"):
        self.dashboard = create_app(app, lambda environ: self.level)
        self.level, self.client, self.page = level, self.dashboard.test_client(), None

    def open(self, address, **arguments):
        query = f"?{urlencode(arguments, errors='surrogatepass')}" if arguments else ""
        self.page = Page(self.client.get(address + query))
        return self.page

    def follow(self, label):
        return self.open(dict(self.page.links)[label])

    def press(self, label, **typed):
        address, own = self.page.buttons[label]
        assert typed.keys() <= self.page.fields.keys(), "the page has no such field"
        self.page = Page(self.client.post(address, data=self.page.fields | typed | own, follow_redirects=True))
        return self.page
