"""A list of problems in a temporary file. As dicts in memory they would take 2 kB each."""

import array
import marshal
import tempfile
import weakref
from collections.abc import Sequence
from typing import Any

from plain_rlvr.console import user_error
from plain_rlvr.data.cells import ChatFormat, Problem, to_json_types


class StoredProblems(Sequence[Problem]):
    """Append all problems and flush them before reading any. A problem's id is its index."""

    def __init__(self, chat: ChatFormat) -> None:
        self._chat = chat
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._offsets = array.array("q", [0])
        self._places: Sequence[int] = ()  # for each index, which of the file's problems it means
        self._unwritten: list[bytes] = []
        weakref.finalize(self, self._file.close)

    def append(self, problem: Problem, source: str) -> None:
        parts = [problem.prompt, problem.answer, problem.row, problem.tools, source]
        try:
            packed = marshal.dumps(parts)
        except ValueError:  # Converting is slow, so only rows with other than built-in types pay for it here.
            packed = marshal.dumps(to_json_types(parts))
        self._unwritten.append(packed)
        self._offsets.append(self._offsets[-1] + len(packed))
        if len(self._unwritten) == 256:
            self.flush()

    def flush(self) -> None:
        try:
            self._file.write(b"".join(self._unwritten))
            self._file.flush()
        except OSError as error:
            cause = f"cannot hold the problems in {tempfile.gettempdir()} ({error.strerror})"
            raise user_error(f"{cause}; set TMPDIR to a folder with more room") from None
        self._unwritten.clear()
        self._places = range(len(self._offsets) - 1)

    def leave_out(self, ids: set[int]) -> None:
        """Remove the problems with these ids, and number the others anew."""
        self._places = array.array("q", (place for index, place in enumerate(self._places) if index not in ids))

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: int | slice) -> Any:
        selected = range(len(self))[index]
        if isinstance(selected, range):
            return [self[each] for each in selected]
        place = self._places[selected]
        self._file.seek(self._offsets[place])
        packed = self._file.read(self._offsets[place + 1] - self._offsets[place])
        prompt, answer, row, tools, source = marshal.loads(packed)
        return Problem(prompt, answer, to_json_types(row), self._chat, tools, source, selected)
