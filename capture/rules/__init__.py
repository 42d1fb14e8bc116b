"""From ATen to the IR, by family. `table` says how to write a rule."""

from . import activation as activation
from . import attention as attention
from . import comparison as comparison
from . import convolution as convolution
from . import creation as creation
from . import elementwise as elementwise
from . import foreach as foreach
from . import indexing as indexing
from . import loss as loss
from . import matmul as matmul
from . import movement as movement
from . import normalization as normalization
from . import pooling as pooling
from . import random as random
from . import reduction as reduction
from . import scalars as scalars
