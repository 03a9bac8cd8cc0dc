"""Re-exports what other modules define."""

from replay_tf.core.sampling.draws import BATCH as BATCH
from replay_tf.core.sampling.draws import DRAWERS as DRAWERS
from replay_tf.core.sampling.draws import DRAWN as DRAWN
from replay_tf.core.sampling.draws import MEMBER as MEMBER
from replay_tf.core.sampling.draws import MEMBERS as MEMBERS
from replay_tf.core.sampling.draws import NEEDS_TABLES as NEEDS_TABLES
from replay_tf.core.sampling.draws import Members as Members
from replay_tf.core.sampling.draws import members_at as members_at
from replay_tf.core.sampling.priorities import UPDATERS as UPDATERS
