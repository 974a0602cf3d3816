"""The scales, norms and routers of a tuned GGUF are trained against the unquantized model's predictions.

The loss is the exact KL divergence. Each window is seen once, and the rate falls linearly to zero.
"""

import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from quantmill import files
from quantmill.calibration.memory import LOGIT_TOKENS
from quantmill.calibration.walk import batched
from quantmill.corpus.windows import UNSCORED_START
from quantmill.errors import QuantmillError
from quantmill.methods.tuned import effort_costs
from quantmill.methods.tuned.decoding import RoundedModel
from quantmill.methods.tuned.student import Student
from quantmill.methods.tuned.teacher import TeacherStates
from quantmill.quant import precision
from quantmill.system import devices

_MOMENTUM, _MEMORY = 0.8, 0.99  # These are Adam's two betas.
_SAVE_SECONDS = 300


class Trainer:
    def __init__(
        self,
        file: RoundedModel,
        teacher: TeacherStates,
        windows: Sequence[Sequence[int]],
        order: Sequence[int],
        work: Path,
        max_memory_bytes: int | None = None,
    ) -> None:
        """Train on the windows with the numbers in `order`. The folder `work` keeps what a stopped run needs."""
        model, shapes, length = file.model, file.layout.shapes(), len(windows[0])
        effort_costs.training_footprint(shapes, length).fit(model, max_memory_bytes)
        free_bytes = devices.ram_bytes() if model.device == "cpu" else precision.free_bytes(model.device)
        room_bytes = min(free_bytes, max_memory_bytes or free_bytes)
        plan = effort_costs.plan_training(shapes, length, len(order) * length, room_bytes, gpu=model.device != "cpu")
        self._steps = [batched(step, plan.batch_windows) for step in batched(range(len(order)), plan.step_windows)]
        sizes = {(len(batch), length) for step in self._steps for batch in step}
        self._student = Student(file, sizes, work, plan.resident_bytes)
        self._teacher, self._windows, self._order, self._recompute = teacher, windows, order, plan.recomputes
        self._saved = work / "optimizer"
        # Each tensor has its changes, and Adam's means of their gradients and of the squares of those.
        self._state = [
            [tensor.changes, torch.zeros_like(tensor.changes), torch.zeros_like(tensor.changes)]
            for tensor in self._student.trained
        ]

    def run(self, output: Path) -> None:
        """Train, and write the result over the tensors of `output`, which is a copy of the student's file."""
        done, saved_at = self._resume(), time.monotonic()
        for number in tqdm(range(done, len(self._steps)), "Training", len(self._steps), initial=done, unit="step"):
            for batch in self._steps[number]:
                self._add_gradients([self._order[place] for place in batch])
            self._step(number)
            if time.monotonic() - saved_at >= _SAVE_SECONDS:
                with files.staged(self._saved) as path, path.open("wb") as file:
                    torch.save((number + 1, self._state), file)
                saved_at = time.monotonic()
        with output.open("r+b") as file:
            for tensor in self._student.trained:
                tensor.write(file)

    def _resume(self) -> int:
        """Take up the saved state, if there is one, and return the number of steps that it has had."""
        if not self._saved.exists():
            return 0
        done, state = torch.load(self._saved, "cpu", weights_only=True)
        for tensor, ours, theirs in zip(self._student.trained, self._state, state, strict=True):
            for own, saved in zip(ours, theirs, strict=True):
                own.copy_(saved)
            tensor.apply()
        return int(done)

    @precision.wide_products()
    @torch.enable_grad()
    def _add_gradients(self, numbers: Sequence[int]) -> None:
        tokens = torch.tensor([self._windows[number] for number in numbers])
        hidden = self._student.hidden_states(tokens, recompute=self._recompute)
        gradients, length = torch.zeros_like(hidden), tokens.shape[1]
        for place, number in enumerate(numbers):
            wanted = self._teacher.of(number).to(hidden.device).view_as(hidden[place])
            for first in range(min(UNSCORED_START, length // 4), length, LOGIT_TOKENS):
                some = slice(first, first + LOGIT_TOKENS)
                gradients[place, some] = self._head_gradients(hidden[place, some], wanted[some])
        if not gradients.sum().isfinite():
            raise QuantmillError("effort: the rounded model's output is not finite in transformers; use `normal`")
        hidden.backward(gradients)

    def _head_gradients(self, hidden: Tensor, wanted: Tensor) -> Tensor:
        """Return the gradient of the KLD at some last hidden states, and give the last norm its own."""
        expected = _chances(self._student.original_logits(wanted))
        leaf = hidden.detach().requires_grad_()
        logits = self._student.logits(leaf)
        logits.backward(_chances(logits.detach()).sub_(expected))
        assert leaf.grad is not None
        return leaf.grad

    @torch.no_grad()
    def _step(self, number: int) -> None:
        decay = 1 - number / len(self._steps)
        for tensor, (changes, means, squares) in zip(self._student.trained, self._state, strict=True):
            gradient = tensor.take_gradient()
            means.lerp_(gradient, 1 - _MOMENTUM)
            squares.lerp_(gradient.square(), max(1 - _MEMORY, 1 / (number + 1)))
            changes.addcdiv_(means, squares.sqrt().clamp_(min=1e-20), value=-decay * tensor.rate)
            tensor.apply()


def _chances(logits: Tensor) -> Tensor:
    return torch.threshold_(logits.softmax(-1), 1e-12, 0)  # Subnormal numbers would make a CPU crawl.
