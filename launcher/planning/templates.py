"""The shipped templates, and the quoting that keeps users' text as text in them."""

import os
import re
from functools import cache

import jinja2

from launcher.files import shipped


def render(template: str, /, **values: object) -> str:
    return _environment().get_template(template).render(values)


def quote(value: object) -> str:
    """One word of bash that stays on one line and gives ShellCheck no doubt about expansion."""
    text = str(value)
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    if not text.isprintable() or re.search("[\u2018\u2019\u201c\u201d\u2033\u2036]|^~", text):
        plain = re.compile(rb"[\w @%+=:,./-]").match
        pieces = [bytes([byte]) for byte in os.fsencode(text)]
        return "$'" + "".join(p.decode() if plain(p) else f"\\x{p.hex()}" for p in pieces) + "'"
    if re.search(r"[$`\\']", text):
        return '"' + re.sub(r'([$`\\"])', r"\\\1", text) + '"'
    return f"'{text}'"


@cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(shipped("templates")),
        autoescape=jinja2.select_autoescape(["html.j2"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["quote"] = quote
    return environment
