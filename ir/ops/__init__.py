"""Every op, by family. Each module holds an op's type rule, definition and builder together."""

from ..value import broadcast, common_shape, constant, results
from .attention import *
from .collective import *
from .contraction import *
from .control_flow import *
from .convolution import *
from .creation import *
from .elementwise import *
from .fft import *
from .foreign import *
from .indexing import *
from .linalg import *
from .loop import *
from .movement import *
from .normalization import *
from .pooling import *
from .random import *
from .reduction import *
from .special import *
