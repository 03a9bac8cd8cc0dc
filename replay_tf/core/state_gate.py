"""A buffer's state behind its gate."""

from replay_tf.core.codecs.payloads import Payloads
from replay_tf.core.state import State
from replay_tf.core.threads.gate import Gate


class StateGate(Gate):
    """Whenever Python lets go of it, ops see the state's tables as they are then."""

    def __init__(self, state: State) -> None:
        super().__init__()
        self.state = state

    def show_tables(self) -> Payloads:
        """Points kernels at the tables, while the gate is held. Returns what keeps the frames."""
        tables = self.state.tables()
        if not self._has_ops:  # To keep the tables here would keep pages that the state drops.
            self.memory.record.tables = tables.address
        elif tables.lease is not self.memory.lease:
            self.memory.show(tables.address, tables.lease)
        return tables.frames

    _before_opening = show_tables
