"""The page, in Chromium."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.scripted import scripted
from support.threaded import paused, threaded_server

ATTACK = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
REPLY = f"<think>Secret.</think>**Bold** {ATTACK}\n```py\nx = 1 < 2\n```\n" + "again and " * 9

expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("there is no chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def server(llama):
    with threaded_server(llama, api_keys=["key"], reasoning_parser="qwen3") as running:
        yield running


@pytest.fixture
def page(browser, server):
    with browser.new_context(viewport={"width": 375, "height": 700}) as context:
        page, urls, errors = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        page.get_by_label("API key").fill("key")
        page.get_by_role("button", name="Use key").click()
        expect(page.locator("#model")).to_have_text("tiny")
        yield page
    assert not errors and all(each.startswith(server.url) for each in urls)


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.get_by_role("button", name="Send").click()


def test_a_reply_on_a_phone(page, server):
    page.get_by_text("Settings").click()
    page.get_by_label("System prompt").fill("Be brief")
    with scripted(server.steps.engine, REPLY) as prompts:
        say(page, ATTACK)
        expect(page.get_by_role("button", name="Retry")).to_be_visible()
    reply = page.locator(".assistant")
    expect(reply.locator("pre code")).to_have_text("x = 1 < 2")
    expect(reply.locator("p").first).to_have_text(f"Bold {ATTACK}")
    expect(reply.get_by_text("Secret.")).to_be_hidden()
    reply.get_by_text("Thought").click()
    expect(reply.get_by_text("Secret.")).to_be_visible()
    expect(page.locator("#tokens mark").first).to_be_visible()
    expect(page.locator("#stages progress")).to_have_count(1)
    assert "Be brief" in prompts[0] and page.title() == "Outrider"
    assert page.evaluate("document.documentElement.scrollWidth") == 375


def test_stop_and_retry(page, server):
    page.get_by_text("Settings").click()
    page.get_by_label("Most tokens").fill("2")
    with paused(server):
        say(page, "Hi")
        server.wait_for("vllm:num_requests_waiting", 1)
        page.get_by_role("button", name="Stop").click()
        expect(page.get_by_role("button", name="Retry")).to_be_visible()
    with scripted(server.steps.engine, "x" * 99):
        page.get_by_role("button", name="Retry").click()
        expect(page.get_by_role("alert")).to_contain_text("token limit")
    expect(page.locator(".assistant")).to_have_count(1)
