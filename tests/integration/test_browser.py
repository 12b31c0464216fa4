"""The dashboard in a real browser, against a real worker and a real beat.

Starting them all is most of the cost, so this is one visit in several steps.
"""

import signal

from selenium.webdriver import Keys

from celery_dblock import Locks, Schedules
from tests.support.browser import Browser
from tests.support.http import url_printed_by
from tests.support.processes import wait_for
from tests.support.project import job
from tests.support.waiting import parked

KEY = 'job:"<img src=x onerror=alert(1)>"'
TENANT = "<img src=x onerror=alert(1)>"

LOWEST_CONTRAST = """
const colour = (element, name) => getComputedStyle(element)[name].match(/[\\d.]+/g).map(Number);
const behind = (element) => {
  const own = colour(element, "backgroundColor");
  return own[3] === 0 ? behind(element.parentElement) : own;
};
const linear = (value) => (value <= 10 ? value / 255 / 12.92 : ((value / 255 + 0.055) / 1.055) ** 2.4);
const light = ([red, green, blue]) => 0.2126 * linear(red) + 0.7152 * linear(green) + 0.0722 * linear(blue) + 0.05;
const hasText = (element) => [...element.childNodes].some((node) => node.nodeType === 3 && node.data.trim());
const ratios = [...document.querySelectorAll("body *")].filter(hasText)
  .map((element) => light(colour(element, "color")) / light(behind(element)));
return [Math.min(...ratios.map((each) => Math.max(each, 1 / each))), light(behind(document.body)) < 0.5];
"""


def test_an_operator_looks_and_acts(project, proxy, cleanup):
    link = proxy("redis")
    source = job(lock_key="key", lock_on_conflict="defer") + job("report", base=None)
    p = project(source, store=link.url, dblock_wait_in="store")
    server = p.start("dblock", "web", "--port", "0")
    p.start("beat", "-S", "dblock")
    browser = cleanup.enter_context(Browser())
    p.worker()
    url = url_printed_by(server)

    a_page_refreshes_and_keeps_what_is_typed_and_the_focus(p, browser, url)
    an_entry_is_previewed_as_it_is_typed_and_its_slots_appear(p, browser, url)
    every_page_fits_and_can_be_read_at_both_widths_and_in_both_schemes(browser, url)
    parked_calls_are_purged_by_keyboard_alone(p, browser, url)
    assert browser.get_log("browser") == []
    an_outage_is_shown_until_it_ends(browser, url, link)

    server.signal(signal.SIGINT)
    assert server.popen.wait(60) == 0
    assert server.log.count(url.split("/")[3]) == 1
    browser.wait_for_text("The dashboard is not answering.")


def a_page_refreshes_and_keeps_what_is_typed_and_the_focus(p, browser, url):
    browser.get(f"{url}locks")
    browser.wait_for_text("No lock is in use")
    browser.field("q").send_keys("half typ")
    p.hold(p.job, TENANT)
    browser.wait_for_text(KEY, "refused: held")
    browser.keys("ed")
    assert browser.field("q").get_property("value") == "half typed"
    browser.tab_to(KEY)
    for _ in range(137):
        p.job.delay(TENANT, value="hunter2")
    browser.wait_for_text("1 of 1 at once 137")
    assert browser.focused_label() == KEY
    Locks(p.app).pause(KEY)  # The calls must stay parked, however long the next steps take.


def an_entry_is_previewed_as_it_is_typed_and_its_slots_appear(p, browser, url):
    browser.get(f"{url}entry/new")
    for name, text in {"name": "nightly", "task": "report", "schedule": "30 9 * * mon", "timezone": "Tokio"}.items():
        browser.field(name).send_keys(text)
    browser.wait_for_text("there is no such time zone")
    browser.field("timezone").clear()
    browser.field("timezone").send_keys("asia/tokyo")
    browser.wait_for_text("09:30:00 JST")
    browser.field("schedule").clear()
    browser.field("schedule").send_keys("1s", Keys.ENTER)
    browser.wait_for_text("Saved nightly.")
    wait_for(lambda: browser.execute_script("return document.querySelector('.strip .good')?.textContent") == "✓")
    assert Schedules(p.app).get("nightly").timezone == "Asia/Tokyo"


def every_page_fits_and_can_be_read_at_both_widths_and_in_both_schemes(browser, url):
    pages = ["", "locks", f"lock?key={KEY}", "schedules", "entry?name=nightly", "entry/edit?name=nightly", "history"]
    for page in [*pages, f"lock/release?key={KEY}"]:
        browser.get(url + page)
        assert "hunter2" not in browser.page_source
        for width, scheme in [(360, "dark"), (1280, "light")]:
            browser.emulate(width, scheme)
            assert browser.execute_script("return document.documentElement.scrollWidth") <= width, page
            contrast, is_dark = browser.execute_script(LOWEST_CONTRAST)
            assert (contrast >= 4.5, is_dark) == (True, scheme == "dark"), (page, contrast)


def parked_calls_are_purged_by_keyboard_alone(p, browser, url):
    browser.get(url)
    steps = {KEY: "A new call would be refused", "Purge…": "137 parked calls will end", "Purge": "Purged 137 calls."}
    for label, result in steps.items():
        assert Locks(p.app).status(KEY).waiting == 137
        browser.tab_to(label)
        browser.keys(Keys.ENTER)
        browser.wait_for_text(result)
    parked(p, 0, KEY)
    browser.wait_for_text("from the dashboard", "an operator purged it")


def an_outage_is_shown_until_it_ends(browser, url, link):
    link.break_link()
    browser.wait_for_text("The store is not answering. This page is from", "Holders")
    browser.get(f"{url}schedules")
    browser.wait_for_text("Nothing can be shown until it is back")
    link.mend()
    browser.wait_for_text("Recent slots")
