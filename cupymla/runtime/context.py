"""Where one call runs: on the host, or on a device and one of its streams."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import streams, toolkit
from .array import DTYPES, HOST, NAMES, Array, dense_strides, place_name
from .libraries import CUPY, NUMPY, Library, libraries_with_streams, library_of, native_library
from .metadata import Integers
from .recording import Launch, Recording
from .toolkit import cupy


class _Thread(threading.local):
    bound = False
    """Whether this thread has a CUDA context, which the driver's calls do not make for themselves."""
    workspace: tuple[int, int, int, int, Any] = (HOST, 0, 0, 0, None)
    """Device, stream, size, address and owner of the last one used outside a graph."""
    recording: Recording | None = None


this_thread = _Thread()


def reserve_workspace(device: int, stream: int, library: Library, size: int) -> int:
    """The address of this thread's workspace, outside a graph."""
    its_device, its_stream, room, address, _ = this_thread.workspace
    if its_device != device or its_stream != stream or room < size:
        address, owner = library.allocate(size, device)
        this_thread.workspace = device, stream, size, address, owner
    return address


class ExecContext:
    """The context of one call. All of its device work goes inside `with ctx:`.

    `arguments` are the call's arrays by name; host metadata and None are ignored. The first chooses
    the kind of the results, and the stream: its library's current one, or CuPy's if it has none.

    A `shared` call has no data of the caller's to tell which library the caller works in, so it is
    ordered with the current streams of both CuPy and torch.
    """

    __slots__ = (
        "_foreign",
        "_graph_workspace",
        "_held",
        "_others",
        "_previous",
        "_recording",
        "_stream",
        "_temporary",
        "device",
        "library",
    )

    def __init__(self, arguments: dict[str, Integers | None], *, shared: bool = False) -> None:
        first = next(iter(arguments.values()))
        assert isinstance(first, Array)
        self.device = device = first.device
        self.library = first.library
        self._foreign: list[Array] = []
        for name, array in arguments.items():
            if type(array) is not Array:
                continue
            if array.device != device:
                raise ValueError(
                    f"{name}: expected data on {place_name(device)}, where {next(iter(arguments))} is, "
                    f"got data on {place_name(array.device)}"
                )
            if array.library.foreign:
                self._foreign.append(array)
        self._stream, self._recording = 0, this_thread.recording
        self._others: Sequence[int] = ()
        if device == HOST:
            return
        if toolkit.import_errors:
            toolkit.require_gpu()
        self._held: list[Any] = []  # until the device has run this call
        self._temporary: list[Any] = []  # until it is queued, after which the allocator's stream order protects it
        self._graph_workspace: Array | None = None
        self._stream = first.library.stream(device)
        if shared:
            everyone = {library.stream(device) for library in libraries_with_streams()}
            captured = [stream for stream in everyone if streams.capturing(stream)]
            self._stream = captured[0] if captured else self._stream
            self._others = () if captured else tuple(everyone - {self._stream})
        for array in arguments.values():
            if type(array) is not Array:
                continue
            if array.lease:
                array.lease.lend(self._stream, self.library)
            elif array.library is not self.library and array.library.stream(device) != self._stream and not shared:
                self._held.append(array)  # its own allocator would reuse it without waiting for this stream
        if recording := self._recording:
            recording.place = recording.place or (device, self._stream, self.library)
            recording.refused |= shared or self.capturing or recording.place[:2] != (device, self._stream)

    @classmethod
    def on(cls, device: int, library: Library | None = None) -> ExecContext:
        """For a call that has no array yet."""
        return cls({"": Array(0, (), (), "uint8", device, library or native_library(device), None)})

    @classmethod
    def of_metadata(cls, arguments: dict[str, Integers], first_source: object) -> ExecContext:
        """For a call that has only metadata: where any of it is on a device, or else on the host."""
        on_device: dict[str, Integers | None] = {name: each for name, each in arguments.items() if type(each) is Array}
        return cls(on_device) if on_device else cls.on(HOST, library_of(first_source))

    @property
    def stream(self) -> int:
        """For work that does not go through `run`. A recording would miss it, so such a call is never cached."""
        if self._recording:
            self._recording.refused = True
        return self._stream

    def run(self, launch: Launch) -> None:
        launch.run(self._stream)
        if self._recording:
            self._recording.launches.append(launch)

    @property
    def on_host(self) -> bool:
        return self.device == HOST

    @property
    def capturing(self) -> bool:
        return streams.capturing(self._stream)

    def __enter__(self) -> ExecContext:
        if self.device == HOST:
            return self
        runtime = cupy.cuda.runtime
        self._previous = runtime.getDevice()
        if self._previous != self.device or not this_thread.bound:
            runtime.setDevice(self.device)
            streams.shield_captures_from_collector()
            this_thread.bound = True
        for other in self._others:
            streams.order(other, self._stream)
        if self._foreign and not self.capturing:
            streams.order(CUPY.stream(self.device), self._stream)  # the stream that their library made wait
        return self

    def __exit__(self, *error: object) -> None:
        if self.device == HOST:
            return
        try:
            if self._held or self._foreign:
                streams.keep_alive((self._held, self._foreign), self._stream)
            for other in self._others:
                streams.order(self._stream, other)
        finally:
            if self._previous != self.device:
                cupy.cuda.runtime.setDevice(self._previous)

    def _needs_graph_memory(self, library: Library) -> bool:
        """torch gives each graph a pool of its own. CuPy's pool would hand a graph's memory out again."""
        return (library is CUPY or library.foreign) and self.capturing

    def empty(self, shape: tuple[int, ...], dtype: str) -> Array:
        """A new array. If it is for the caller, pass it through `result` at the end."""
        if self.device == HOST:
            return self.library.empty(shape, dtype, HOST)
        if self._stream and self._needs_graph_memory(self.library):
            with streams.outside_capture_rules():
                made = self.library.empty(shape, dtype, self.device)
            self._held.append(made)
        else:
            made = self.library.empty(shape, dtype, self.device)
            self._temporary.append(made)
        if self._recording:
            self._recording.track(made)
        return made

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Array:
        made = self.empty(shape, dtype)
        if self.on_host:
            made.numpy().view(np.uint8).fill(0)
        elif size := made.extent()[1]:
            cupy.cuda.runtime.memsetAsync(made.ptr, 0, size, self.stream)
        return made

    def result(self, made: Array) -> Any:
        result = self.library.result(made)
        if self._recording:
            self._recording.results.append((result, made))
        return result

    def workspace(self, size: int) -> Array:
        """Device bytes that the next kernels may use. Asking again may give the same ones."""
        made = Array(self._workspace_address(size), (size,), (1,), "uint8", self.device, self.library, None)
        if self._recording:
            self._recording.track(made)
            self._recording.workspaces.append(made)
        return made

    def _workspace_address(self, size: int) -> int:
        if not self.capturing:
            return reserve_workspace(self.device, self._stream, self.library, size)
        if not self._needs_graph_memory(self.library):
            if self._graph_workspace is None or self._graph_workspace.shape[0] < size:
                self._graph_workspace = self.empty((size,), "uint8")
            return self._graph_workspace.ptr
        workspaces = streams.graph_memory(self._stream).workspaces
        if workspaces.get(self._stream, (0, 0))[1] < size:
            workspaces[self._stream] = self.empty((size,), "uint8").ptr, size
        return workspaces[self._stream][0]

    def upload(self, values: Sequence[np.ndarray]) -> list[Array]:
        """Copy host arrays to where the call runs, all at once and through pinned memory, without waiting."""
        starts = list(itertools.accumulate([-(-each.nbytes // 16) * 16 for each in values], initial=0))
        size = max(starts.pop(), 16)
        target = self.empty((size,), "uint8")
        self._send(values, starts, target, size)
        arrays = []
        for start, each in zip(starts, values, strict=True):
            dtype = NAMES[each.dtype]
            layout = each.shape, dense_strides(each.shape, dtype), dtype
            arrays.append(Array(target.ptr + start, *layout, self.device, target.library, target.owner))
        return arrays

    def wrap(self, array: Array) -> Any:
        """A part of what this context made, as an array of its library."""
        if array.library is not CUPY:
            return array.library.wrap(array)
        start = array.owner.data  # the device is current and the memory is the pool's, which makes this quick
        return cupy.ndarray(array.shape, DTYPES[array.dtype], start + (array.ptr - start.ptr), array.strides)

    def _send(self, values: Sequence[np.ndarray], starts: Sequence[int], target: Array, size: int) -> None:
        if not size:
            return
        if self.on_host:
            staging = target.numpy().reshape(-1).view(np.uint8)
        else:
            with streams.outside_capture_rules():
                pinned = cupy.cuda.alloc_pinned_memory(size)
            self._held.append(pinned)
            staging = np.frombuffer(pinned, np.uint8, size)
        for start, each in zip(starts, values, strict=True):
            np.ndarray(each.shape, each.dtype, staging, start)[...] = each
        if not self.on_host:
            runtime = cupy.cuda.runtime
            runtime.memcpyAsync(target.ptr, pinned.ptr, size, runtime.memcpyHostToDevice, self.stream)

    def fill(self, target: Array, values: np.ndarray) -> None:
        """Overwrite a dense array with a host array of its size, without waiting."""
        self._send([values], [0], target, values.nbytes)

    def place(self, values: np.ndarray) -> Array:
        """A host array's copy where the call runs, fit for `result`."""
        made = self.empty(values.shape, values.dtype.name)
        self.fill(made, values)
        return made

    def adopt(self, values: np.ndarray) -> Array:
        """A large host array to keep: on the host itself, or else a copy that takes no pinned memory and may wait."""
        values = np.ascontiguousarray(values)
        if self.on_host:
            return NUMPY.view(values, "")
        made, runtime = self.empty(values.shape, values.dtype.name), cupy.cuda.runtime
        runtime.memcpyAsync(made.ptr, values.ctypes.data, values.nbytes, runtime.memcpyHostToDevice, self.stream)
        self.synchronize()
        return made

    def download(self, values: Integers, name: str) -> np.ndarray:
        """Metadata as int64 or float64 on the host. For a device array this waits for the stream."""
        if isinstance(values, np.ndarray):
            return values
        if self.capturing:
            raise ValueError(f"{name}: expected values on the host while a graph is captured, got a device array")
        return self.fetch(values).astype(np.float64 if "float" in values.dtype else np.int64)

    def fetch(self, array: Array) -> np.ndarray:
        """An array's values on the host, at its own strides. For a device array this waits for the stream."""
        if self.on_host:
            return array.numpy()
        low, size = array.extent()
        copy = np.empty(size, np.uint8)
        if size:
            runtime = cupy.cuda.runtime
            runtime.memcpyAsync(copy.ctypes.data, low, size, runtime.memcpyDeviceToHost, self.stream)
            self.synchronize()
        return replace(array, ptr=copy.ctypes.data + array.ptr - low, device=HOST, library=NUMPY, owner=copy).numpy()

    def synchronize(self) -> None:
        if not self.on_host and not self.capturing:
            cupy.cuda.runtime.streamSynchronize(self.stream)
