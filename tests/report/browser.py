import contextlib
import shutil

ARGUMENTS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@contextlib.contextmanager
def launch_chromium():
    from playwright.sync_api import sync_playwright

    path = shutil.which("chromium")
    assert path, "no chromium on PATH; tests/report/run.sh installs it"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=ARGUMENTS)


def list_record_ids(page):
    return page.locator("article h2").all_text_contents()


def list_columns(page, selector):
    """The names of the responses whose header cell matches `selector`."""
    buttons = page.locator(f"thead th{selector} .disclosure")
    return buttons.evaluate_all("buttons => buttons.map(button => button.ariaLabel)")


def is_on_screen(locator):
    """Whether each matching element is wholly in the viewport, with its centre uncovered."""
    return locator.evaluate_all("""elements => elements.length > 0 && elements.every(element => {
        const { left, top, right, bottom } = element.getBoundingClientRect();
        const topmost = document.elementFromPoint((left + right) / 2, (top + bottom) / 2);
        const isInside = left >= 0 && top >= 0 && right <= innerWidth && bottom <= innerHeight;
        return isInside && element.contains(topmost);
    })""")
