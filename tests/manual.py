"""Do what a page of the docs says."""

import re
import shlex
from pathlib import Path

from builders import write

ROOT = Path(__file__).parents[1]


def blocks(page):
    """Each fenced block's language, the file that it is to be saved as, and its text."""
    return re.findall(r"```(\w+)(?: file=(\S+))?\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def follow(page, cli=None):
    """In the working folder. With `cli`, its commands run too. Returns the names that its Python
    defines, and each command's output."""
    names, outputs = {}, []
    for _, file, text in blocks(page):
        if file:
            write(Path(file), text)
    for language, _, text in blocks(page):
        if language == "python":
            exec(compile(text, page.name, "exec"), names)
        elif language == "sh" and cli:
            for line in text.replace("\\\n", " ").splitlines():
                status, out, err = cli(*shlex.split(line, comments=True)[1:])
                assert status == 2 * ("# stops" in line), err
                outputs.append(out)
    return names, outputs
