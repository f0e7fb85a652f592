"""Makes mlx-lm's server end when it cannot serve.

It loads its model on a second thread, and a failure on either thread leaves the other running.
"""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any
from unittest import mock

import mlx.core as mx


@contextlib.contextmanager
def ending_on_failure(server: Any) -> Iterator[None]:
    load_default, listen = server.ModelProvider.load_default, server._run_http_server
    generate = server.ResponseGenerator._generate
    loading: Future[None] = Future()

    def load_and_tell(provider: Any) -> None:
        try:
            load_default(provider)
        except Exception as error:
            loading.set_exception(error)
            # This ends the thread in silence, and the main thread reports the error.
            raise SystemExit from error
        loading.set_result(None)

    def generate_and_clear(generator: Any) -> None:
        try:
            generate(generator)
        finally:
            # MLX aborts at exit if a thread that has just ended still holds its streams.
            mx.clear_streams()

    def listen_once_loaded(
        host: str, port: int, generator: Any, *rest: Any, **options: Any
    ) -> None:
        try:
            loading.result()
            listen(host, port, generator, *rest, **options)
        finally:
            generator.stop_and_join()

    with (
        mock.patch.object(server.ModelProvider, "load_default", load_and_tell),
        mock.patch.object(server.ResponseGenerator, "_generate", generate_and_clear),
        mock.patch.object(server, "_run_http_server", listen_once_loaded),
    ):
        yield
    # The ranks that do not listen come here when their thread ends.
    if loading.done():
        loading.result()
