"""Answer for the other stages of torch's pipeline, which tell each other their tensors' shapes.

Every stage but the last sends the same hidden state. The driver traces the first stage first, so
what that one sends is kept in a file, and the later stages receive it.
"""

import pickle
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch.distributed.pipelining import schedules, stage

SENT = "hidden-state.pickle"


def answer_for_peers(scratch: Path) -> None:
    """Have each stage infer its shapes, from what its neighbours would have told it."""

    def send(own: Any, message: Any, _: int) -> None:
        if own.is_first:
            (scratch / SENT).write_bytes(pickle.dumps(message))

    def receive(own: Any, source: int) -> Any:
        if source < own.stage_index:
            return pickle.loads((scratch / SENT).read_bytes())
        gradients = (replace(output, requires_grad=False) for output in own._stage_meta.outputs)
        return stage._StageBackwardMeta(backward_metas=tuple(gradients))

    def infer_shapes(_: object, stages: Any, *__: Any, **___: Any) -> None:
        for own in stages:
            own._inference_mode = schedules.InferenceMode.DYNAMIC

    stage.PipelineStage._send_meta, stage.PipelineStage._recv_meta = send, receive
    schedules._PipelineSchedule._warmup_p2p = infer_shapes
