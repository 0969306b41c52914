"""Zeroth-order fine-tuning, with the layers streamed from the host.

MeZO is by Malladi et al., "Fine-Tuning Language Models with Just Forward Passes" (arXiv
2305.17333). A step nudges the weights both ways along a random direction, and moves them along it
by the slope between the two losses. The direction is rebuilt from a seed whenever it is needed, so
there are no gradients, moments or saved activations.

The streaming follows Wang et al., "ZO2: Scalable Zeroth-Order Fine-Tuning for Extremely Large
Language Models with Limited GPU Memory" (arXiv 2503.12668). While one layer computes, the next
arrives and the last leaves, and a layer is updated only when it next arrives. ZO2 also runs both
nudges on one visit, whereas here each pass fetches the layers.

It needs far more steps than AdamW, so its tokens per second say nothing of the time to learn.
"""

import zlib
from functools import partial

from autotune.schema.technique import Cost, Technique

EPSILON = 1e-3  # the size of a nudge
# A layer gets the update, two nudges and the undoing of one, if a step has one micro-batch. Each
# writes a direction, reads it, and reads and writes the 16-bit weights.
MOVED_BYTES_PER_WEIGHT = 4 * 4 * 2


class ZerothOrder(Technique):
    """A step is two forward passes, with three layers on the device at a time."""

    name = "zeroth_order"
    lossy = True
    needs_more_steps = True

    def refusal(self, problem):
        if problem.job.adapter != "none":
            return "zeroth_order trains every weight, so it needs job.adapter=none"
        if problem.job.task != "lm":
            return "zeroth_order needs job.task=lm"
        if problem.cluster.unified_memory:
            return (
                f"zeroth_order streams from the host, whose memory {problem.cluster.device} shares"
            )
        return None

    def cost(self, problem):
        return Cost(
            has_backward=False,
            forward_passes=2,
            resident_layers=3,
            optimizer_bytes_per_weight=0,
            optimizer_moved_bytes_per_weight=MOVED_BYTES_PER_WEIGHT,
        )

    def optimizer(self, model, run):
        return MeZO(model, run.problem.job.learning_rate, run.problem.job.seed)


def add_direction(weights, seed, scale):
    """Add a multiple of the seed's direction to these named weights, one tensor at a time."""
    import torch

    for name, weight in weights.items():
        generator = torch.Generator(weight.device).manual_seed(
            zlib.crc32(f"{seed} {name}".encode())
        )
        weight.add_(torch.empty_like(weight).normal_(generator=generator), alpha=scale)


class MeZO:
    """This optimizer nudges each layer as it passes the device, and the other weights in place."""

    def __init__(self, model, learning_rate, seed):
        self.learning_rate, self.job_seed, self.steps = learning_rate, seed, 0
        self.seed, self.nudge = None, 0.0
        self.window = Window(model)
        weights = model.named_parameters()
        self.ends = {name: weight for name, weight in weights if not name.startswith("layers.")}
        self.owed = {}  # the last update's seed and scale, for each layer that still awaits it
        for index, layer in enumerate(model.layers):
            layer.register_forward_pre_hook(partial(self.before_layer, index))
            layer.register_forward_hook(partial(self.after_layer, index))

    def step(self, closure):
        """Measure the loss's slope along a new direction, and descend it."""
        self.steps += 1
        self.seed = (self.job_seed, self.steps)
        ahead, behind = self.loss_at(EPSILON, closure), self.loss_at(-EPSILON, closure)
        scale = -self.learning_rate * (ahead - behind).item() / (2 * EPSILON)
        add_direction(self.ends, self.seed, scale)
        self.owed = dict.fromkeys(range(len(self.window.homes)), (self.seed, scale))

    def loss_at(self, nudge, closure):
        """Return the loss so far along the step's direction."""
        self.nudge = nudge
        add_direction(self.ends, self.seed, nudge)
        loss = closure()
        add_direction(self.ends, self.seed, -nudge)
        return loss

    def before_layer(self, index, *_):
        """Bring a layer to the device, up to date and nudged."""
        weights = self.window.enter(index)
        if index in self.owed:
            add_direction(weights, *self.owed[index])
        add_direction(weights, self.seed, self.nudge)

    def after_layer(self, index, *_):
        """Let a layer go. Only one that has just been updated differs from the host's."""
        is_updated = self.owed.pop(index, None) is not None
        if is_updated:
            add_direction(self.window.computing, self.seed, -self.nudge)
        self.window.leave(index, write_back=is_updated)


class Window:
    """The window has three layers on the device. Copies run on a stream for each direction."""

    def __init__(self, model):
        import torch

        self.model, self.device = model, model.embedding.weight.device
        self.homes = [
            dict(layer.named_parameters(f"layers.{index}"))
            for index, layer in enumerate(model.layers)
        ]
        self.arriving, self.computing, self.leaving = {}, {}, {}
        self.backend = torch.get_device_module(self.device)
        self.uploads, self.downloads = self.backend.Stream(), self.backend.Stream()

    def enter(self, index):
        """Give a layer its weights on the device, return them, and start fetching the next's."""
        if index == 0:
            self.backend.current_stream().wait_stream(self.downloads)
            self.fetch(0)
        self.backend.current_stream().wait_stream(self.uploads)
        self.computing, self.arriving = self.arriving, {}
        if index + 1 < len(self.homes):
            self.fetch(index + 1)
        self.install(self.computing)
        return self.computing

    def leave(self, index, write_back):
        """Give a layer the host's weights again, and start sending it the new ones if asked."""
        self.install(self.homes[index])
        self.backend.current_stream().wait_stream(self.downloads)
        self.leaving = self.computing if write_back else {}
        self.computing = {}
        self.copy(self.leaving, self.homes[index], self.downloads)

    def fetch(self, index):
        """Start copying a layer to new memory on the device."""
        import torch

        for name, home in self.homes[index].items():
            empty = torch.empty_like(home, device=self.device)
            self.arriving[name] = torch.nn.Parameter(empty, requires_grad=False)
        self.copy(self.homes[index], self.arriving, self.uploads)

    def copy(self, sources, targets, stream):
        """Copy on a side stream, once the device has done all that it was given so far."""
        stream.wait_stream(self.backend.current_stream())
        with self.backend.stream(stream):
            for name, source in sources.items():
                targets[name].copy_(source, non_blocking=True)

    def install(self, weights):
        """Make these tensors the model's parameters of their names."""
        for name, weight in weights.items():
            path, _, own_name = name.rpartition(".")
            setattr(self.model.get_submodule(path), own_name, weight)
