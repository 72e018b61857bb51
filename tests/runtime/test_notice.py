"""The line that says why a first call takes long."""

import io
import logging
import threading
from unittest import mock

import pytest

from regionops.runtime import cache, notice


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.was_written = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.was_written.set()
        return super().write(text)


@pytest.fixture
def short_patience(monkeypatch):
    monkeypatch.setattr(notice, "_seconds_until_notice", 0.0)


@pytest.mark.usefixtures("short_patience")
def test_a_terminal_gets_one_line_while_the_compiler_still_works():
    with mock.patch("sys.stderr", Terminal()) as terminal:
        for _ in range(2):
            with notice.compiling():
                assert terminal.was_written.wait(60)
    (line,) = terminal.getvalue().splitlines()
    assert str(cache.folder()) in line and "regionops warmup" in line


def test_short_compilations_are_silent_but_add_up(monkeypatch):
    monkeypatch.setattr(notice, "_seconds_until_notice", 1000.0)
    monkeypatch.setattr(notice, "time", mock.Mock(monotonic=iter([0, 400, 500, 1100, 1200, 1300]).__next__))
    with mock.patch("sys.stderr", Terminal()) as terminal:
        with notice.compiling():
            pass
        assert not terminal.getvalue()
        with notice.compiling():
            pass
        with notice.compiling():
            assert terminal.was_written.wait(60)


@pytest.mark.usefixtures("short_patience")
@pytest.mark.parametrize(
    ("stream", "level"), [(io.StringIO(), logging.NOTSET), (None, logging.NOTSET), (Terminal(), logging.ERROR)]
)
def test_a_file_or_a_quiet_logger_gets_nothing(caplog, stream, level):
    caplog.set_level(level, "regionops.compile")
    with mock.patch("sys.stderr", stream), mock.patch("threading.Timer") as timer, notice.compiling():
        assert not timer.called


@pytest.mark.usefixtures("short_patience")
def test_a_compilation_goes_on_where_no_thread_can_start():
    no_threads = mock.patch("threading.Timer.start", side_effect=RuntimeError)
    with mock.patch("sys.stderr", Terminal()), no_threads as start, notice.compiling():
        assert start.called
