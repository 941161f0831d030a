"""Lets the pages link as they do in a repository browser, and still make a whole site.

The README becomes the home page, and any other file outside docs/ that a page links to becomes a
page under source/. A link to a missing file is left for `mkdocs build --strict` to report.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).parents[1]
LINK = re.compile(r"(?<=\]\()(?![a-z]+:)[^)#\s]+")


def site_path(path: str) -> str:
    """Where a file of the repository is, among the site's sources."""
    if path == "README.md":
        return "index.md"
    if path.startswith("docs/"):
        return path.removeprefix("docs/")
    return f"source/{path.removesuffix('.md').lstrip('.')}.md"


def resolve(link: str, page: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(page), link))


def as_page(path: str) -> tuple[str, list[str]]:
    """A file as Markdown with the site's links, and the files that it links to."""
    text = (ROOT / path).read_text(encoding="utf-8")
    if not path.endswith(".md"):
        language = "python" if path.endswith(".py") else "text"
        return f"# `{path}`\n\n`````{language}\n{text}\n`````\n", []
    linked = []

    def relink(link: re.Match) -> str:
        linked.append(resolve(link[0], path))
        return posixpath.relpath(site_path(linked[-1]), posixpath.dirname(site_path(path)) or ".")

    # Every other piece is code, in which `f[0](x)` is no link.
    pieces = re.split(r"(^```.*?^```|`[^`\n]*`)", text, flags=re.DOTALL | re.MULTILINE)
    pieces[::2] = [LINK.sub(relink, piece) for piece in pieces[::2]]
    return "".join(pieces), linked


def on_files(files, config):
    pending = ["README.md", *(f"docs/{file.src_uri}" for file in files.documentation_pages())]
    seen = set(pending)
    while pending:
        path = pending.pop()
        text, linked = as_page(path)
        if path.startswith("docs/"):
            files.get_file_from_path(site_path(path)).content_string = text
        else:
            files.append(File.generated(config, site_path(path), content=text))
        new = {each for each in linked if not each.startswith("docs/") and (ROOT / each).is_file()}
        pending += new - seen
        seen |= new
    return files
