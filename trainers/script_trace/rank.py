"""Run the user's script as one rank, until it has taken two steps."""

import faulthandler
import os
import re
import runpy
import sys
import traceback
from typing import Any

from torch._subclasses import fake_tensor

from ..fake_gpu import driver
from .libraries import GPU_LIBRARIES
from .messages import CannotFollow, RankLaunch, Session
from .steps import StepTraced, StepTracer

QUOTED_CHARACTERS = 400
WITHOUT_A_KERNEL = re.compile(r"Could not run '(\S+)' with arguments from the 'CUDA' backend")
LIMITS_OF_FAKE_TENSORS = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedOperatorException,
)


def trace_rank(session: Session, launch: RankLaunch, framework: Any) -> dict[str, Any]:
    """Return the rank's `memory`, or what is `unfollowed`, or the `error` that stopped it."""
    faulthandler.enable()
    os.environ.update(launch.environment)
    sys.path[1:1] = launch.import_paths
    sys.argv = [session.program, *launch.arguments]
    tracer = StepTracer(driver.state.gpu.ledger)
    try:
        framework.adapt(launch, tracer)
        with driver.state.gpu:
            _run_program(session)
    except StepTraced as traced:
        return {"memory": traced.args[0], "stand_ins": list(dict.fromkeys(tracer.stand_ins))}
    except CannotFollow as refusal:
        return {"unfollowed": list(refusal.args)}
    except SystemExit as exit:
        if exit.code:
            return {"error": f"exited with {exit.code}", "is_in_log": isinstance(exit.code, int)}
    except Exception as error:
        traceback.print_exc()
        return _result_of(error)
    return {"error": "ended before its second training step"}


def _run_program(session: Session) -> None:
    if session.is_module:
        runpy.run_module(session.program, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(session.program, run_name="__main__")


def _result_of(error: Exception) -> dict[str, Any]:
    """Tell a limit of the fake GPU from an error that the script may also meet on a real one."""
    if isinstance(error, LIMITS_OF_FAKE_TENSORS):
        return {"unfollowed": [f"the operator {error.func}, which needs real values"]}
    if isinstance(error, ImportError) and (error.name or "").split(".")[0] in GPU_LIBRARIES:
        return {"unfollowed": [f"the import of {error.name}, whose kernels need a GPU"]}
    if isinstance(error, NotImplementedError) and (missing := WITHOUT_A_KERNEL.match(str(error))):
        return {"unfollowed": [f"the operator {missing[1]}, which needs a GPU"]}
    message = str(error).strip().partition("\n")[0][:QUOTED_CHARACTERS]
    return {"error": f"stopped at {type(error).__name__}: {message}"}
