"""Time as the caller's stream sees it, which can be many steps behind the host's."""

from typing import Any

from shardwin.device.cuda import Gpu


class StreamClock:
    """The `DeviceClock` of a GPU. It asks, and never waits."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def busy(self) -> bool:
        return not self._gpu.current_stream().query()

    def stamp(self) -> Any:
        return self._gpu.stamp(self._gpu.current_stream())

    def seconds_between(self, first: Any, second: Any) -> float | None:
        if not (second.query() and first.query()):
            return None
        return max(float(first.elapsed_time(second)) / 1000, 0.0)
