# The public names, for type checkers. At run time `__init__.py` loads each at its first use.
from typing import Any

from . import checkpointers as checkpointers
from . import rate_limiters as rate_limiters
from . import selectors as selectors
from .client import Client as Client
from .dataset import TrajectoryDataset as TrajectoryDataset
from .errors import DeadlineExceededError as DeadlineExceededError
from .errors import ReverbError as ReverbError
from .history import TrajectoryColumn as TrajectoryColumn
from .samples import ReplaySample as ReplaySample
from .samples import SampleInfo as SampleInfo
from .server import Server as Server
from .table import Table as Table
from .tf_client import TFClient as TFClient
from .writer import TrajectoryWriter as TrajectoryWriter

def install() -> None: ...
def __getattr__(name: str) -> Any: ...  # Reverb's other modules, and the names that we lack.
