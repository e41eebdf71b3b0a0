import pytest

from tests.report.browser import launch_chromium


@pytest.fixture(scope="session")
def browser():
    with launch_chromium() as browser:
        yield browser


@pytest.fixture
def open_page(browser):
    """Opens a file at 1366x768. Fails the test if it logs an error or requests another resource."""
    page, errors, opened_urls, requested_urls = browser.new_page(), [], set(), set()
    page.set_viewport_size({"width": 1366, "height": 768})
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text))
    page.on("request", lambda request: requested_urls.add(request.url.partition("#")[0]))

    def open_page(path, fragment=""):
        opened_urls.add(path.as_uri())
        page.goto(path.as_uri() + fragment)
        return page

    yield open_page
    page.close()
    assert not errors
    assert requested_urls <= opened_urls
