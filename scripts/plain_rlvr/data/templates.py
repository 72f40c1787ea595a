"""`--prompt-template`: render a question from a row's columns in Jinja's sandbox. A row's own text is never run."""

import math
import os
from pathlib import Path
from typing import Any

from plain_rlvr.console import require, user_error
from plain_rlvr.data.files import Row, Source, encoding_of, first_line


def read_template(path: str, flag: str) -> str:
    try:
        file = Path(path).expanduser()
        return file.read_text(encoding_of(Source(path, flag), file))
    except (OSError, UnicodeError) as error:
        raise user_error(f"{flag} {path}: cannot read it ({first_line(error)}); give a UTF-8 file") from None


class PromptTemplate:
    """`given` is the template's text, or the path of a file that holds it."""

    def __init__(self, given: str) -> None:
        import jinja2.meta
        import jinja2.sandbox

        is_file = os.path.isfile(os.path.expanduser(given))
        self.text = read_template(given, "--prompt-template") if is_file else given
        jinja = jinja2.sandbox.ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined, finalize=_blank_if_null)
        try:
            self._template = jinja.from_string(self.text)
        except jinja2.TemplateSyntaxError as error:
            raise user_error(f"--prompt-template is not valid Jinja in line {error.lineno}: {error}") from None
        self.names = jinja2.meta.find_undeclared_variables(jinja.parse(self.text))
        require(self.names, f"--prompt-template {given!r} is no file, or names no column as in '{{{{ question }}}}'")

    def render(self, row: Row) -> str:
        """Make the row's question. Raises ValueError if the template fails, as on a missing column."""
        try:
            return self._template.render({"row": row, **row})
        except Exception as error:  # A template is a program, and may raise anything.
            raise ValueError(f"--prompt-template fails ({error}) on the columns {', '.join(map(repr, row))}") from None

    def fits(self, row: Row) -> bool:
        try:
            return bool(self.render(row))
        except ValueError:
            return False

    def uses(self, column: str) -> bool:
        return column in self.names or ("row" in self.names and column in self.text)


def _blank_if_null(value: Any) -> Any:
    return "" if value is None or (isinstance(value, float) and math.isnan(value)) else value
