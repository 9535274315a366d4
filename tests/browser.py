"""A real browser that reaches nothing but this machine."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright
from support import OFFLINE

WIDTHS = (1280, 360)  # a desk and a phone


@contextmanager
def browsing(width=1280):
    """A page, with touch at a phone's width. Raises if a script has failed on it."""
    # The rule that keeps the browser offline covers numeric addresses too.
    flags = [*OFFLINE[:-1], f"{OFFLINE[-1]}, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)
        size, errors = {"width": width, "height": 740}, []
        page = browser.new_page(viewport=size, has_touch=width < 600, ignore_https_errors=True)
        page.on("pageerror", errors.append)
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert errors == []
