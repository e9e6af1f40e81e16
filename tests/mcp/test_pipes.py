"""Messages on a pipe stay whole and in order, however full it is."""

import os
from concurrent.futures import ThreadPoolExecutor

from agents_sync.mcp import pipes


def open_pipe():
    reading, writing = os.pipe()
    return open(reading, "rb", buffering=0), pipes.PipeWriter(open(writing, "wb", buffering=0))


def test_lines_from_many_threads_do_not_interleave():
    source, writer = open_pipe()
    lines = {letter: [letter * size for size in (1, 200_000, 2, 70_000)] for letter in (b"a", b"b")}
    with source, ThreadPoolExecutor(4) as threads:
        threads.submit(writer.drain)
        read = threads.submit(list, pipes.read_lines(source))
        written = threads.map(lambda own: [writer.write(x + b"\n") for x in own], lines.values())
        assert all(map(all, written))
        writer.close()
        for letter, own in lines.items():
            assert [line for line in read.result() if letter in line] == own


def test_what_waits_for_a_reader_is_bounded(monkeypatch):
    monkeypatch.setattr(pipes, "_MAX_QUEUED", 2)
    source, writer = open_pipe()
    assert [writer.write(bytes(2**21)) for _ in range(3)] == [True, True, False]
    source.close()
    writer.drain()  # It returns, since the pipe is broken.
