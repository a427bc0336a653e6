"""An object that lives in a second Python process, with a JAX runtime of its own."""

import os
import pickle
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import cloudpickle

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"


class Worker:
    """Builds `factory(*arguments)` in a new process, which ends when this handle is dropped.

    Unlike `multiprocessing`, it takes closures and notebook functions, and does not run the user's
    script again.
    """

    def __init__(self, factory: Callable[..., Any], *arguments: Any) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-c", _START, *map(str, sys.path)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Each process would otherwise claim most of a GPU's memory.
            env=os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
            start_new_session=True,  # so that Ctrl-C is for the caller alone
        )
        self._lock, self._stop = threading.Lock(), weakref.finalize(self, _stop, self._process)
        self.call(factory, *arguments)

    @property
    def is_alive(self) -> bool:
        """Whether the process still runs."""
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(the object, *arguments)` returns or raises there."""
        requests, answers = self._process.stdin, self._process.stdout
        assert requests is not None
        assert answers is not None
        request = cloudpickle.dumps((function, arguments))
        with self._lock:
            try:
                pickle.dump(request, requests)
                requests.flush()
                error, result = pickle.load(answers)
            except (EOFError, OSError):
                self._stop()
                raise RuntimeError(
                    "The sampler's worker process ended, perhaps for lack of memory. "
                    "cp.gibbs runs the same sampler without one."
                ) from None
            except BaseException:  # an unread answer would be taken for that of the next call
                self._stop()
                raise
        if error:
            raise error
        return result


def serve() -> None:
    """Answer calls until the caller has gone. The first one builds the object."""
    answers = os.fdopen(os.dup(1), "wb")
    held: list[Any] = []
    os.dup2(2, 1)  # what the model prints must not get among the answers
    requests = os.fdopen(0, "rb")
    while requests.peek(1):
        request = pickle.load(requests)
        answer: tuple[Exception | None, Any] = None, None
        try:
            function, arguments = pickle.loads(request)
            if held:
                answer = None, function(*held, *arguments)
            else:
                held.append(function(*arguments))
        except Exception as error:
            answer = error, None
        cloudpickle.dump(answer, answers)
        answers.flush()


def _stop(process: subprocess.Popen) -> None:
    process.kill()
    with suppress(BrokenPipeError), process:  # leaving closes the pipes and waits
        pass
