"""The pages of the manual's site that are not in docs/: MkDocs calls these hooks."""

import re
from pathlib import Path

from mkdocs.structure.files import File

import shardwin
import shardwin.ingest

ROOT = Path(__file__).parents[1]
README = (ROOT / "README.md").read_text()


def on_config(config):
    """The menu is the README's table of pages."""
    config.nav = [{"Home": "index.md"}]
    for topic, links in re.findall(r"(?m)^\| (.*?) \| (.*docs/.*) \|$", README.partition("## Manual")[2]):
        pages = re.findall(r"\[(.*?)\]\((?:docs/)?(.*?)\)", links)
        config.nav.append({topic: [{title[0].upper() + title[1:]: page} for title, page in pages]})
    config.nav.append({"Reference": [{"Every name and argument": "reference.md"}]})


def on_files(files, config):
    pages = {"index.md": README, "CHANGELOG.md": (ROOT / "CHANGELOG.md").read_text()}
    pages = {name: text.replace("](docs/", "](") for name, text in pages.items()}
    pages["reference.md"] = reference()
    for path in ROOT.glob("examples/*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
    for name, text in pages.items():
        files.append(File.generated(config, name, content=text))


def on_page_markdown(markdown, **_):
    return re.sub(r"\]\(\.\./(examples/\w+|CHANGELOG)\.\w+", r"](\1.md", markdown)


def reference():
    """A section for each public name. The source of shardwin.ingest lies in ingest/."""
    lines = ["# Every name and argument"]
    for package in (shardwin, shardwin.ingest):
        for name in package.__all__:
            module = getattr(package, name).__module__.replace("shardwin.ingest", "ingest")
            lines.append(f"::: {module}.{name}")
    return "\n\n".join(lines)
