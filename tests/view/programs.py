"""Short random programs of views, in-place writes, detach, .data, hooks and retained gradients."""

import random
import traceback
import warnings

import lightning.pytorch as pl
import torch
from ranks import on_ranks
from torch.utils.data import DataLoader
from toys import assert_close, trainer

from lightning_dpx.errors import ViewError

# `a` and `b` are earlier tensors. An operation that saves its operand gets a clone, which no later line can change.
NEW = """
    a.transpose(0, -1); a.movedim(0, -1); a[:, 0]; a[..., :2]; a[..., 1:]; a[0]; a[1:]; a[None]; a.chunk(2, -1)[0]
    a.reshape(-1); a.flatten(0, 1); a.flatten(1); a.view(a.shape); a.contiguous(); a.transpose(0, -1).contiguous()
    a.unsqueeze(1).expand(-1, 2, *a.shape[1:]); torch.stack([a, a])[1]; torch.cat([a, a]).chunk(2)[1]
    a.detach(); a.data; torch.from_numpy(a.detach().numpy()); a.detach().clone().requires_grad_()
    a.clone(); a * 2; a + b; a.clone().tanh().clone(); a.clone() * s.scale; a.flip(0); a.cumsum(0)
    a.mean(0); a.sum(); a - a.mean(); a + s.shift; s.shift * 2
"""
ACTIONS = """
    a.mul_(2); a.add_(1); a.zero_(); a.add_(b); a.add_(s.scale); a.clamp_(min=0); a[0] = 3; a[:1] += 1; a[..., 0] *= 2
    a.data.mul_(3); a.detach().add_(1); a.detach().numpy()[..., 0] = 5; s.kept.data = a.detach() * 1
    with torch.no_grad(): a.sub_(1)
    a.retain_grad(); a.retain_grad(); hook(a, s.note(PLACE)); hook(a, lambda g: g / (1 + g.norm()))
    s.trainer.is_global_zero; s.trainer.is_global_zero; s.trainer.is_global_zero; v.pop(PICK); loss = loss + weighed(a)
    s.seen[PLACE] = torch.autograd.grad(loss + weighed(a), a, retain_graph=True)[0]
    weighed(a).backward(retain_graph=True, inputs=[s.shift])
"""


def forms(text):
    return [form.strip() for line in text.strip().splitlines() for form in line.split(";")]


def weighed(tensor):
    weights = torch.arange(1, 1 + tensor.numel(), dtype=tensor.dtype).sin().view(tensor.shape)
    return (tensor.clone() * weights).square().mean()


def hook(tensor, function):
    """torch crashes if the tensor had a hook as a leaf, and has since got a graph as a view."""
    if "has_hook" not in vars(tensor):
        tensor.has_hook = True
        tensor.grad_fn, tensor.register_hook(function)


class Program(pl.LightningModule):
    """Each step runs the next of ``programs``, and adds to ``results``."""

    def __init__(self, programs):
        super().__init__()
        self.programs, self.results = programs, []
        self.weight = torch.nn.Parameter(torch.arange(9.0, dtype=torch.float64).cos().view(3, 3))
        self.scale = torch.nn.Parameter(torch.tensor(0.7, dtype=torch.float64))

    def note(self, place):
        return lambda gradient: self.seen.update({place: gradient.clone()})

    def training_step(self, x):
        self.shift = torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64, requires_grad=True)  # A leaf, and no parameter.
        self.kept, self.seen = torch.zeros((), dtype=torch.float64), {}
        x = x.clone()
        names = {"s": self, "torch": torch, "weighed": weighed, "hook": hook, "v": [x, x.clone() @ self.weight + 0]}
        names["loss"] = self.scale.square()
        del x
        for line in self.programs[len(self.results)]:
            exec(line, names)
            names["a"] = names["b"] = None
        self.values = names["v"]
        loss = names["loss"] + sum(map(weighed, self.values))
        names.clear()
        return loss

    def on_after_backward(self):
        gradients = [each.grad for each in (*self.values, self.weight, self.scale, self.shift)]
        gradients = [None if each is None else each.clone() for each in gradients]
        self.results.append([self.values, gradients, dict(sorted(self.seen.items())), self.kept])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)


def batch_of(rows):
    return torch.arange(rows * 6, dtype=torch.float64).sin().view(rows, 2, 3)


def on_one_device(lines, rows):
    """What torch alone gives."""
    program = Program([lines])
    program.trainer = type("Trainer", (), {"is_global_zero": True})()
    program.training_step(batch_of(rows)).backward()
    program.on_after_backward()
    return program.results[0]


def draw(seed):
    """A program that runs on one device, and its batch's size: on three ranks 1 + 1 + 0, and up to 3 + 2 + 2 rows."""
    dice = random.Random(seed)
    rows, lines, count = dice.choice([2, 3, 4, 5, 7]), [], 2
    while len(lines) < 7:
        is_new = dice.random() < 0.5
        form = f"v.append({dice.choice(forms(NEW))})" if is_new else dice.choice(forms(ACTIONS))
        if "PICK" in form and count < 2:
            continue
        a, b = (max(dice.randrange(count), dice.randrange(count)) for _ in "ab")
        form = form.replace("PLACE", str(len(lines))).replace("PICK", str(dice.randrange(count)))
        line = f"a, b = v[{a}], v[{b}]\n{form}"
        try:
            on_one_device([*lines, line], rows)
        except (RuntimeError, IndexError, ValueError, TypeError):
            continue
        lines.append(line)
        count += is_new - form.startswith("v.pop")
    return lines, rows


def _compared(result, lines, rows):
    try:
        assert_close(result, on_one_device(lines, rows))
    except AssertionError as error:
        return str(error)
    return "agrees"


def _outcomes(kind, programs):
    """One fit runs them all, and starts again after each that raises."""
    found = []
    while remaining := programs[len(found) :]:
        model = Program([lines for lines, _ in remaining])
        data = DataLoader(batch_of(7), batch_sampler=[range(rows) for _, rows in remaining])
        ending = []
        try:
            trainer(kind, 3, {"view": "global"}, max_epochs=1).fit(model, data)
        except ViewError:
            ending = ["refused"]
        except Exception:
            ending = [traceback.format_exc(limit=-4)]
        found += [_compared(result, *program) for result, program in zip(model.results, remaining)] + ending
    return found


def check(kind, seeds):
    """How many of the programs agree with one device, and those that neither agree nor raise a ViewError."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        programs = {seed: draw(seed) for seed in seeds}

    def run_all():
        warnings.simplefilter("ignore")
        return _outcomes(kind, list(programs.values()))

    by_program = list(zip(*on_ranks(run_all, 3 if kind == "ddp" else 1, timeout=60 + len(programs))))
    failures = [
        f"Seed {seed}, {rows} rows: {' | '.join(lines)!r}\n{found}"
        for (seed, (lines, rows)), by_rank in zip(programs.items(), by_program)
        for found in sorted(set(by_rank) - {"agrees", "refused"})[:1]
    ]
    return sum(set(by_rank) == {"agrees"} for by_rank in by_program), failures
