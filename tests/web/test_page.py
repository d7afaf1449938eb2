"""The web page, in a real browser."""

import re
import time

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.processes import find_program, wait_for_address, wait_until
from tests.traffic import HOUR, MINUTE, make_count_records, write_lines
from tests.web.conftest import MARKUP_PAGE

expect.set_options(timeout=60_000)


@pytest.fixture
def tab():
    """Yield a Chromium tab. The test fails if its `errors` ends with any console error, exception or dialog."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=find_program("chromium"), args=["--disable-quic"])
        page = browser.new_page()
        page.errors = []
        page.on("console", lambda message: message.type == "error" and page.errors.append(message.text))
        page.on("pageerror", page.errors.append)
        page.on("dialog", page.errors.append)
        yield page
        assert page.errors == []


def test_demo_surge_appears_without_reload(pagecast, tab):
    demo = pagecast.start("demo", "--serve", "0", overrides={"pagecast.cli.demo.INTERACTIVE_HOUR_DELAY_S": 0.3})
    tab.goto(wait_for_address(demo))
    expect(tab.locator("h1")).to_have_text("Traffic is normal")
    tab.evaluate("window.isFirstLoad = true")
    # A busy machine may miss the first surge, so the timeout covers later ones.
    expect(tab.locator("h1")).to_have_text("Surge on /blog/launch", timeout=180_000)
    expect(tab.locator("#accuracy")).to_contain_text("Seasonal naive")
    tab.locator("#incidents").get_by_role("link", name="/blog/launch").click()
    expect(tab.locator("#impulses")).to_contain_text("Mon 28 Dec")
    assert tab.evaluate("window.isFirstLoad")


def test_search_navigation_and_markup_escaping(shared_api, tab):
    tab.goto(str(shared_api.base_url))
    expect(tab.locator("#notice")).to_contain_text("This is not live. The input ended at Thu 11 Jan 2024 09:00")
    expect(tab.locator("#odd")).to_contain_text(MARKUP_PAGE)
    tab.keyboard.press("/")
    tab.keyboard.type("ONERROR")
    expect(tab.get_by_role("option")).to_have_text([MARKUP_PAGE])
    tab.keyboard.press("ArrowDown")
    tab.keyboard.press("Enter")
    expect(tab.locator("h1")).to_have_text(MARKUP_PAGE)
    tab.set_viewport_size({"width": 360, "height": 740})
    tab.emulate_media(color_scheme="dark")
    tab.goto(tab.url)
    expect(tab.locator("h1")).to_have_text(MARKUP_PAGE)
    expect(tab.locator("canvas")).to_have_count(5)
    assert tab.locator("main img").count() == 0
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    with tab.expect_download() as download:
        tab.get_by_text("Download CSV").click()
    assert download.value.path().read_text().count(MARKUP_PAGE) == 240 + 24
    tab.get_by_role("combobox").fill("page")
    tab.keyboard.press("Enter")
    expect(tab.locator("#listing tbody tr")).to_have_count(3)
    tab.go_back()
    expect(tab.locator("h1")).to_have_text(MARKUP_PAGE)


def test_empty_stale_and_disconnected_states(pagecast, tab):
    process = pagecast.start("run", write_lines("views.jsonl", []), "--follow", "--step", "1m", "--serve", "0")
    tab.goto(wait_for_address(process))
    expect(tab.locator("h1")).to_have_text("Waiting for traffic")
    start_s = int(time.time()) // MINUTE * MINUTE - 90 * MINUTE
    write_lines("views.jsonl", make_count_records({"/": [50] * 30}, MINUTE, start_s))
    stale_notice = re.compile(r"This data is stale. The last bucket closed 6\d minutes")
    expect(tab.locator("#notice")).to_contain_text(stale_notice)
    expect(tab.locator("h1")).to_have_text("Traffic is unknown")
    assert "normal" not in tab.title() + tab.locator("#subtitle").inner_text()
    assert tab.errors == []
    process.kill()
    expect(tab.locator("#notice")).to_contain_text("pagecast does not answer")
    wait_until(lambda: tab.errors)
    tab.goto("about:blank")
    tab.errors[:] = [error for error in tab.errors if "net::ERR_" not in str(error)]


@pytest.mark.parametrize("status_override", [{"state": "starting"}, {"state": "stale"}, {"broker_answers": False}])
def test_normal_headline_is_retracted_on_stale_status(pagecast, tab, status_override):
    start_s = int(time.time()) // HOUR * HOUR - 29 * HOUR
    path = write_lines("views.jsonl", make_count_records({"/": [50] * 30}, HOUR, start_s))
    tab.goto(wait_for_address(pagecast.start("run", path, "--follow", "--lateness", "0", "--serve", "0")))
    expect(tab.locator("h1")).to_have_text("Traffic is normal")
    tab.route(re.compile("/api/status"), lambda route: route.fulfill(json=route.fetch().json() | status_override))
    expect(tab.locator("h1")).to_have_text("Traffic is unknown")
    expect(tab).to_have_title("Traffic is unknown · pagecast")
    tab.unroute_all(behavior="wait")
