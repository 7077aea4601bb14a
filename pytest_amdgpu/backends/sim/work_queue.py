"""Work that the simulated device has accepted but not yet finished. There is none unless a fault is planted."""

import time


class WorkQueue:
    """Holds the seconds of pretended work that a wait for the device has to sit out."""

    seconds = 0.0
    synchronize_waits = True

    @classmethod
    def finish(cls) -> None:
        if cls.seconds:
            time.sleep(cls.seconds)
            cls.seconds = 0.0

    @classmethod
    def synchronize(cls, device: object = None) -> None:
        if cls.synchronize_waits:
            cls.finish()
