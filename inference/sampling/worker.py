"""An object that lives in a second Python process, with a JAX runtime of its own."""

import io
import os
import pickle
import subprocess
import sys
import sysconfig
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import cloudpickle

_START = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__} import serve; serve()"
_PICKLING = threading.RLock()  # which modules go by value is a global setting


class WorkerLostError(RuntimeError):
    """A worker's process ended before it answered."""


class Worker:
    """Builds `factory(*arguments)` in a new process, which ends with `close` or this handle.

    Unlike `multiprocessing`, it takes closures and notebook functions, and does not run the user's
    script again. It does not wait for the building, whose errors the first call raises.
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
        self._lock, self.close = threading.Lock(), weakref.finalize(self, _stop, self._process)
        self._unanswered = 0
        self._send(factory, arguments)

    @property
    def is_alive(self) -> bool:
        """Whether the process still runs."""
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """What `function(the object, *arguments)` returns or raises there."""
        assert self._process.stdout is not None
        with self._lock:
            self._send(function, arguments)
            with self._talking():
                answers = [pickle.load(self._process.stdout) for _ in range(self._unanswered)]
            self._unanswered = 0
        for error, _ in answers:
            if error:
                raise error
        return answers[-1][1]

    def _send(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        assert self._process.stdin is not None
        with _PICKLING:
            request = cloudpickle.dumps((function, arguments))
        with self._talking():
            pickle.dump(request, self._process.stdin)
            self._process.stdin.flush()
        self._unanswered += 1

    @contextmanager
    def _talking(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, OSError, pickle.UnpicklingError):
            self.close()
            raise WorkerLostError(
                "The sampler's worker process ended, perhaps for lack of memory. "
                "cp.gibbs runs the same sampler without one."
            ) from None
        except BaseException:  # an unread answer would be taken for that of the next call
            self.close()
            raise


def by_value(value: Any) -> Any:
    """Stands for a value in a message, with the user's own modules as they are now in memory.

    Their functions travel with their code and globals, instead of being imported from disk.
    """
    libraries = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    with _PICKLING, io.BytesIO() as file:
        listed = {*cloudpickle.list_registry_pickle_by_value(), "__main__"}
        modules = [
            module
            for name, module in list(sys.modules.items())
            if (path := getattr(module, "__dict__", {}).get("__file__"))
            and module.__name__ == name
            and name not in listed
            and name.partition(".")[0] != __name__.partition(".")[0]
            and not {"site-packages", "dist-packages"}.intersection(Path(path).parts)
            and not any(map(Path(path).is_relative_to, libraries))
        ]
        try:
            for module in modules:
                cloudpickle.register_pickle_by_value(module)
            _ClassesByName(file).dump(value)
        finally:
            for module in modules:
                cloudpickle.unregister_pickle_by_value(module)
        return _Pickled(file.getvalue())


class _ClassesByName(cloudpickle.Pickler):
    """A copy of a class would lose what its module registered, as with JAX for a pytree."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type) and value.__module__ != "__main__":
            module = sys.modules.get(value.__module__)
            if getattr(module, value.__qualname__, None) is value:
                return NotImplemented
        return super().reducer_override(value)


class _Pickled:
    """Unpickles as what its bytes do."""

    def __init__(self, data: bytes) -> None:
        self._data = data

    def __reduce__(self) -> tuple[Any, ...]:
        return pickle.loads, (self._data,)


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
