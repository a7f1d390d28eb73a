"""The site's first page is the README, and links out of the manual's folder become plain text."""

import pathlib
import re

_README = pathlib.Path(__file__).parents[1] / "README.md"


def on_page_markdown(markdown, page, **_):
    if page.file.src_uri == "index.md":
        markdown = _README.read_text(encoding="utf-8")
        markdown = re.sub(r"\]\((examples|CHANGELOG\.md)\)", r"](../\1)", markdown)
        markdown = markdown.replace("](docs/", "](")
    return re.sub(r"\[([^]]+)\]\(\.\./([^)]+)\)", r"`\2`", markdown)
