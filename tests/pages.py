"""The code in a Markdown page."""

import re
import shlex


def blocks(text, language):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return [code for name, code in fenced if name == language]


def commands(text):
    """The arguments of each shardwin command."""
    lines = "".join(blocks(text, "") + blocks(text, "sh")).replace("\\\n", " ").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if re.match(r"shardwin \w+ ", line)]
