"""What becomes of an error that a user's function raises."""

from __future__ import annotations

from hf_shardsafe.decode.aliases import Row
from hf_shardsafe.decode.faults import is_machine_fault
from hf_shardsafe.decode.lazy import skippable_cause
from hf_shardsafe.errors import ShardError, ShardSafeError, printable, redact
from hf_shardsafe.pipeline.origin import origin_of
from hf_shardsafe.reader.context import Context


def place_of(row: Row) -> str:
    origin = origin_of(row)
    return origin.describe() if origin else ""


def name_place(error: Exception, place: str) -> None:
    """Add the shard and the record to an error, which keeps its type and its traceback."""
    if not place or isinstance(error, ShardError):  # that one names its own
        return
    note = f"while processing {place}"
    has_plain_message = type(error).__str__ is BaseException.__str__ and [type(arg) for arg in error.args] == [str]
    if has_plain_message:
        error.args = (f"{error.args[0]} ({note})",)
    elif hasattr(error, "add_note"):
        error.add_note(note)
    elif error.__cause__ is None:  # before Python 3.11, a traceback shows no notes
        error.__cause__ = ShardSafeError(note)
        error.__cause__.__context__ = error.__context__


def skipped_as_damaged(error: Exception, context: Context) -> bool:
    """Count the record as skipped, if the error came from decoding it and its dataset skips such records."""
    if damage := skippable_cause(error):
        context.error_budget.skip_late(damage, damage.max_error_rate)
    return damage is not None


def is_fault_of_the_record(error: BaseException | None) -> bool:
    """A server that is down, a missing package or a lack of memory says nothing about the record in hand."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        if is_machine_fault(error):
            return False
        if isinstance(error, ShardSafeError):
            return isinstance(error, ShardError)
        seen.add(id(error))
        error = error.__cause__
    return True


def as_shard_error(error: Exception, row: Row) -> ShardError:
    """For the warning about a skipped row."""
    if isinstance(error, ShardError):
        return error
    cause = f"the function given to map() raised {type(error).__name__}: {redact(str(error))[:200]}"
    return ShardError(printable(f"{place_of(row) or 'a row'}: {cause}"))
