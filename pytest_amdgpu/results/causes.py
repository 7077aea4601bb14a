"""Why a case went wrong. Code decides by a cause's code, which never changes; its words are for people."""

from enum import Enum, unique


@unique
class Cause(Enum):
    """The ways in which a case can fail. Each one's code is its name in lower case."""

    # One op, against the CPU
    WRONG_VALUES = "Wrong values"
    WRONG_NON_FINITE = "Wrong NaN or infinity"
    WRONG_SHAPE = "Wrong shape"
    WRONG_DTYPE = "Wrong dtype"
    WRONG_RESULT_COUNT = "Wrong number of results"
    WRONG_DEVICE = "Result on the wrong device"
    WRONG_SEEDING = "Wrong seeding"
    WRONG_DISTRIBUTION = "Wrong distribution"
    CHANGES_INPUT = "Changes an input"
    WRITES_OUTSIDE_VIEW = "Writes outside a view"
    NO_GRADIENT = "No output requires a gradient, though one does on the CPU."
    # Half precision
    HALF_ACCUMULATOR = "Accumulates in half precision"
    INTERMEDIATE_OVERFLOW = "An intermediate overflows"
    OVERFLOW_STAYS_FINITE = "Overflow does not give infinity"
    WRONG_WITH_MASK = "Wrong with a mask"
    WRONG_IMAGE = "Wrong, flat or NaN image"
    WRONG_IN_FLOAT32_TOO = "Wrong values, in float32 too"
    WRONG_AUTOCAST = "Wrong autocast"
    WRONG_GRAD_SCALER = "Wrong GradScaler step"
    OVERFLOW = "Overflow"
    # Models
    WRONG_OP = "Wrong op"
    WRONG_OUTPUT = "Wrong output"
    WRONG_EVAL_OUTPUT = "Wrong output in eval mode"
    WRONG_LOSS = "Wrong loss"
    NON_FINITE_LOSS = "The loss is NaN or infinite"
    WRONG_GRADIENT = "Wrong gradient"
    DROPPED_GRADIENT = "Dropped gradient"
    NON_FINITE_GRADIENTS = "Non-finite gradients"
    WRONG_OPTIMIZER_STEP = "Wrong optimizer step"
    WRONG_BUFFER = "Wrong buffer"
    DOES_NOT_LEARN = "Does not learn"
    MEMORY_GROWS = "Memory grows with every step"
    CPU_FALLBACK = "CPU fallback"
    SYNCHRONIZE_RETURNS_EARLY = "synchronize() returns before the queued work has finished"
    # Kernels at real sizes, compiled code, and several GPUs
    UNWRITTEN_OUTPUT = "Leaves some of its output unwritten"
    NOT_REPEATABLE = "Differs from one call to the next"
    TOO_SLOW = "Far slower than this device should be"
    WRONG_WHEN_COMPILED = "Wrong when compiled"
    WRONG_ON_REPLAY = "Wrong when a captured graph is replayed"
    WRONG_COPY = "Wrong copy between cards"
    WRONG_COLLECTIVE = "Wrong collective"
    WRONG_DISTRIBUTED_STEP = "Wrong DDP step"
    # Exceptions and deaths. A problem's `cause` mostly has the backend's own words in place of these.
    UNSUPPORTED = "The backend lacks it"
    RAISED = "An exception"
    ASSERTION_FAILED = "A test's own assertion failed"
    NEEDS_CUDA = "It needs CUDA itself"
    PROGRAMS_OWN = "The program's own error"
    TOOL_LIMIT = "A limit of this tool"
    OUT_OF_MEMORY = "Out of memory"
    DEVICE_LOST = "The device was lost"
    GPU_HANG = "The GPU hung"
    SHARED_GPU_RESET = "The GPU hung or was reset while several cells ran on it"
    GPU_MEMORY_FAULT = "A kernel touched memory that is not its own"
    PROCESS_DIED = "The process died"
    HUNG = "The process hung"
    FATAL_DTYPE = "Every tensor of this dtype ends or hangs the process"
    MACHINE_DOWN = "The machine froze or went down"
    CUT_OFF_TWICE = "The run was cut off twice"
    PREDICTED = "Predicted to go wrong"
    NOT_MEASURED = "It was not measured"
    OTHER = "Another cause"

    @property
    def code(self) -> str:
        return self.name.lower()


BY_CODE = {cause.code: cause for cause in Cause}
OPEN_ENDED = frozenset(
    {
        *(Cause.UNSUPPORTED, Cause.RAISED, Cause.ASSERTION_FAILED, Cause.PROCESS_DIED, Cause.HUNG, Cause.FATAL_DTYPE),
        *(Cause.MEMORY_GROWS, Cause.PREDICTED, Cause.NOT_MEASURED, Cause.NEEDS_CUDA, Cause.OTHER),
    }
)
"""Each of these stands for many causes, which a problem's own words tell apart."""
