"""Views as Markdown, read back by a real parser."""

import re

import pytest
from markdown_it import MarkdownIt

from steelyard.core.markdown import markdown
from steelyard.core.view import Command, Grid, View

PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
TEXTS = [
    "[a](http://127.0.0.1/x) ![b](c) <img src=x> </details> <!-- &amp; [^1] [x]: y",
    "@someone (@a/team) #12 o/r#3 GH-4 8f08580 www.example.test a@example.test :smile: $x$",
    "a | b \\| c `d` ``@e`` *f* _g_ __h__ ~~i~~ snake_case \\ @x|`y",
    "- item\n\n# heading\n| a |\n|---|\n```",
    "1. item",
    "> [!NOTE] quoted",
]


@pytest.mark.parametrize("text", TEXTS)
def test_text_stays_text_everywhere(text):
    def parsed(filler):
        grid = Grid(filler, [filler, filler], [[filler, filler]], filler)
        command = Command("Run", filler)
        return PARSER.parse(markdown(View("T", "S", [grid], [], [filler], (), grid, command)))

    tokens = parsed(text)
    assert [token.type for token in tokens] == [token.type for token in parsed("plain")]
    inline = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for line in inline for child in line} <= {"text", "code_inline"}
    shown = ["".join(child.content for child in line) for line in inline]
    assert shown.count(" ".join(text.split())) == 13
    outside = " ".join(child.content for line in inline for child in line if child.type == "text")
    assert not re.search(r"[@#$]|://|www\.|GH-|8f08580|:smile:", outside)


def test_it_fits_a_comment_with_the_verdict_first_and_the_rest_folded():
    huge = Grid("Huge", ["a"] * 5, [["é@" * 5000] * 5] * 500)
    verdict = Grid("Gate failed", (), [], "It is worse.")
    text = markdown(View("T", "S", [huge] * 20, warnings=["*" * 9999] * 50, verdict=verdict))
    assert len(text.encode()) < 65_536
    assert text.startswith("### Gate failed\n\nIt is worse.")
    assert text.endswith("The report has them all.\n\n</details>\n")
