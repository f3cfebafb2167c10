from .api import compile_blocks as compile_blocks
from .api import load as load
from .api import plan_of as plan_of
from .api import quantize as quantize
from .api import save as save
from .compile.compiler import CompileStats as CompileStats
from .errors import DqcError as DqcError
from .errors import RunError as RunError
from .integrations.pretrained import register as register
from .integrations.quantizer import DqcConfig as DqcConfig
from .models.own_loop import denoising_step as denoising_step
from .models.request import Request as Request
from .plan import Plan as Plan
from .planning.recipe import Recipe as Recipe
from .serving.replicas import send_weights as send_weights
from .serving.updates import RankResult as RankResult
from .serving.updates import update_weights as update_weights
from .serving.warm_up import warm_up as warm_up
from .serving.wire import Peer as Peer
from .tools.compare import compare as compare
from .tools.compare import compare_folders as compare_folders
from .tools.report.schema import Report as Report
from .tools.tune import tune as tune
from .tools.tune.schema import Tuning as Tuning

__version__: str
