"""The code in a Markdown page."""

import re
import shlex


def fenced(text):
    """Each block's language and code."""
    return re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def blocks(text, language):
    return [code for name, code in fenced(text) if name == language]


def commands(text):
    """The arguments of each shardwin command."""
    return _commands_in("".join(blocks(text, "") + blocks(text, "sh")))


def program(text):
    """The page's Python and its shardwin commands as one script, in the order in which a reader runs them."""
    lines = ["import shardwin.cli"]
    for language, code in fenced(text):
        if language == "python":
            lines.append(code)
        elif language in ("", "sh"):
            lines += [f"assert shardwin.cli.main({command}) == 0" for command in _commands_in(code)]
    return "\n".join(lines)


def _commands_in(code):
    lines = code.replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"shardwin \w+ ", line)]
