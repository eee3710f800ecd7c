"""Reading a page as a visitor does."""

import html
import re


def words(page):
    """The text of a page on one line, with a space wherever a tag was."""
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", page)).split())
