"""Whatever happens to the caches' folders costs only time."""

import os
import random
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from unittest import mock

import pytest

from tests.support import families
from tests.support.caches import (
    block_files,
    both_caches,
    running,
    tokens,
    uncached,
    weight_files,
)
from tests.support.engine import in_fork
from tests.support.models import write_model

PROMPT = tokens(200)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    write_model(folder, "gpt_oss", **families.GPT_OSS | {"max_position_embeddings": 256})
    return folder


@pytest.fixture(scope="module")
def expected(model):
    return in_fork(uncached, model, PROMPT)[0]


def truncate(file, draw):
    os.truncate(file, draw.randrange(file.stat().st_size))


def alter(file, draw, place=None):
    facts, data = file.stat(), bytearray(file.read_bytes())
    data[draw.randrange(4096) if place is None else place] ^= 1 << draw.randrange(8)
    file.chmod(0o600)
    file.write_bytes(data)
    os.utime(file, ns=(facts.st_atime_ns, facts.st_mtime_ns))


def alter_the_end(file, draw):
    alter(file, draw, -draw.randrange(1, 200))


def swap(file, draw):
    other = draw.choice([each for each in block_files(file.parents[2]) if each != file])
    file.unlink()
    file.write_bytes(other.read_bytes())


def ask(model, folder):
    with running(model, both_caches(folder)) as engine:
        return engine.ask(PROMPT), engine.converted


def damage_in_each_way(model, folder, expected):
    draw = random.Random(0)
    ask(model, folder)
    for damage in (truncate, alter, alter_the_end, swap):
        (weights,), blocks = weight_files(folder), block_files(folder)
        for file in (weights, *draw.sample(blocks, len(blocks) - 1)):
            file.chmod(0o600)
            damage(file, draw)
        (blocks[0].parent / "total.bytes").write_bytes(draw.randbytes(9))
        answer, converted = ask(model, folder)
        assert (answer.bits, answer.reused < 192, converted > 0) == (expected, True, True)
        assert ask(model, folder) == ((expected, 192), 0)  # All of it was made again.


def test_damaged_entries_are_made_again(model, expected, tmp_path):
    in_fork(damage_in_each_way, model, tmp_path, expected)


def on_a_full_disk(model, folder, room):
    for output in (1, 2):  # The limit would also hold for the file that captures these.
        os.dup2(os.open(os.devnull, os.O_WRONLY), output)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
    return ask(model, folder)[0]


def on_a_read_only_disk(model, folder):
    """Permissions would not stop root."""
    refusal = OSError(30, "Read-only file system")

    def refusing(stock, writes=lambda *_: True):
        def call(path, *args, **kwargs):
            if str(folder) in str(path) and writes(*args):
                raise refusal
            return stock(path, *args, **kwargs)

        return call

    calls = {name: refusing(getattr(os, name)) for name in ("mkdir", "unlink", "utime", "replace")}
    calls["open"] = refusing(os.open, lambda flags, *_: flags & (os.O_WRONLY | os.O_RDWR))
    with mock.patch.multiple(os, **calls):
        return ask(model, folder)


def test_a_full_or_read_only_disk(model, expected, tmp_path):
    assert in_fork(on_a_read_only_disk, model, tmp_path)[0] == (expected, 0)
    for room in (9000, 200_000):  # For no block, and for some of the weights.
        assert in_fork(on_a_full_disk, model, tmp_path, room).bits == expected
        assert not weight_files(tmp_path)
        assert not list(tmp_path.rglob("*.partial"))
    in_fork(ask, model, tmp_path)
    assert in_fork(on_a_read_only_disk, model, tmp_path) == ((expected, 192), 0)


def killed_in(call, count, model, folder):
    stock, calls = getattr(os, call), iter(range(count))

    def half(descriptor, data, *place):
        if next(calls, None) is not None:
            return stock(descriptor, data, *place)
        stock(descriptor, data[: len(data) // 2], *place)
        os.kill(os.getpid(), signal.SIGKILL)

    setattr(os, call, half)
    ask(model, folder)


def test_a_kill_in_mid_write_and_two_servers_on_one_folder(model, expected, tmp_path):
    for call, count in (("pwrite", 5), ("writev", 2)):
        with pytest.raises(BrokenProcessPool):
            in_fork(killed_in, call, count, model, tmp_path / call)
        assert in_fork(ask, model, tmp_path / call)[0].bits == expected
        assert not list(tmp_path.rglob("*.partial"))
    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(lambda _: in_fork(ask, model, tmp_path / "shared"), range(2)))
    assert [answer.bits for answer, _ in both] == [expected] * 2
    assert sorted(bool(converted) for _, converted in both) == [False, True]


def alter_while_serving(model, folder, expected):
    with running(model, both_caches(folder)) as engine:
        (file,) = weight_files(folder)
        file.touch()
        assert engine.ask(PROMPT).bits == expected
        file.chmod(0o600)
        with file.open("r+b") as stream:
            stream.write(b"\x7f" * 4096)
        with pytest.raises(RuntimeError, match="was altered while its weights were in use"):
            engine.ask(PROMPT)


def test_weights_that_are_altered_under_a_server_give_no_answer(model, expected, tmp_path):
    in_fork(alter_while_serving, model, tmp_path, expected)
