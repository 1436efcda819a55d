"""The cache of compiled programs on disk."""

import logging
import os

import jax
import numpy as np
import pytest

from jaxsel._core.sources import SourceSnapshot
from jaxsel._runtime import compile_cache, kernels
from jaxsel._runtime.precision import compute_context
from jaxsel.voting import first_votes


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_logged_failures", set())
    jax.config.update("jax_compilation_cache_dir", None)
    yield tmp_path / "jaxsel"
    jax.config.update("jax_compilation_cache_dir", "")
    jax.config.update("jax_enable_compilation_cache", True)


def run_as_new_process():
    kernels._programs.clear()
    with compute_context():
        assert first_votes(np.tile([0.0, 1.0], (3, 1))).tolist() == [3, 0]


def get_warnings(caplog):
    return [text for name, level, text in caplog.record_tuples if (name, level) == ("jaxsel.cache", logging.WARNING)]


def test_a_later_process_compiles_nothing(cache_directory, compilations, caplog):
    run_as_new_process()
    run_as_new_process()
    assert len(compilations) == len(list(cache_directory.iterdir())) == 1
    assert cache_directory.stat().st_mode & 0o077 == 0
    assert jax.config.jax_compilation_cache_dir is None
    assert get_warnings(caplog) == []


@pytest.mark.parametrize("corrupt", [lambda content: content[:99], lambda content: content[:-9] + bytes(9)])
def test_a_corrupt_program_is_logged_and_compiled_again(cache_directory, compilations, corrupt, caplog):
    run_as_new_process()
    (path,) = cache_directory.iterdir()
    path.write_bytes(corrupt(path.read_bytes()))
    run_as_new_process()
    run_as_new_process()
    assert len(compilations) == 2
    (warning,) = get_warnings(caplog)
    assert "checksum" in warning


def test_an_unusable_directory_is_logged_once_for_each_cause(cache_directory, caplog):
    cache_directory.mkdir()
    cache_directory.chmod(0o777)
    run_as_new_process()
    run_as_new_process()
    cache_directory.rmdir()
    cache_directory.write_text("a regular file")
    run_as_new_process()
    assert cache_directory.read_text() == "a regular file"
    first, second = get_warnings(caplog)
    assert "mode 700" in first
    assert "FileExistsError" in second


@pytest.mark.parametrize("setting", [("jax_compilation_cache_dir", ""), ("jax_enable_compilation_cache", False)])
def test_jax_settings_disable_the_cache(cache_directory, setting):
    jax.config.update(*setting)
    run_as_new_process()
    assert not cache_directory.exists()


def test_the_stored_and_the_loaded_programs_are_bounded(cache_directory, monkeypatch):
    run_as_new_process()
    monkeypatch.setattr(compile_cache, "MAX_CACHE_BYTES", 2.5 * next(cache_directory.iterdir()).stat().st_size)
    monkeypatch.setattr(kernels, "MAX_LOADED_PROGRAMS", 2)
    with compute_context():
        for voter_count in range(4, 8):
            first_votes(np.ones((voter_count, 2)))
    assert len(list(cache_directory.iterdir())) == len(kernels._programs) == 2


def test_a_users_function_is_never_stored(cache_directory, caplog):
    with compute_context():
        assert kernels.kernel()(lambda value: value + 1)(np.ones(())) == 2
    assert not list(cache_directory.glob("*"))
    assert get_warnings(caplog) == []


@pytest.mark.parametrize("is_upgraded_while_compiling", [False, True])
def test_nothing_is_stored_after_sources_change(
    cache_directory, tmp_path, monkeypatch, caplog, is_upgraded_while_compiling
):
    source = tmp_path / "package" / "module.py"
    source.parent.mkdir()
    source.write_text("VERSION = 1")
    monkeypatch.setattr(compile_cache, "IMPORTED_SOURCES", SourceSnapshot(str(source.parent)))
    old_digest = SourceSnapshot(str(source.parent)).compute_digest()

    def upgrade():
        source.write_text("VERSION = 2")
        os.utime(source, (0, 0))

    def compile_program():
        upgrade()
        return jax.jit(abs).lower(1.0).compile()

    if not is_upgraded_while_compiling:
        upgrade()
    assert compile_cache.load_or_compile("key", compile_program)(-1.0) == 1
    assert not list(cache_directory.glob("*"))
    assert "changed after `import jaxsel`" in get_warnings(caplog)[0]
    assert SourceSnapshot(str(source.parent)).compute_digest() != old_digest


def test_a_host_program_is_not_loaded_onto_the_default_backend(cache_directory, compilations, monkeypatch, caplog):
    host = jax.local_devices(backend="cpu")[0]
    get_devices = jax.devices
    monkeypatch.setattr(jax, "devices", lambda backend=None: get_devices(backend) if backend else ["tpu 0", "tpu 1"])
    monkeypatch.setattr(jax, "device_count", lambda backend=None: len(jax.devices(backend)))
    with jax.default_device(host):
        run_as_new_process()
        run_as_new_process()
    assert (len(compilations), get_warnings(caplog)) == (1, [])
