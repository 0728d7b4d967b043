"""A tiny model that is trained to add in three written steps, and one of whose heads spoils the middle one."""

from itertools import product

import torch

from mechdx import Case
from tests.support import tiny

HEAD = "1.2"
QUESTIONS = list(product((1, 2, 3), (1, 2), (1, 2, 3), (0, 1), ("", "So ")))
_PLUS = " " + "plus" * 8
"""One token, with which a reply in words is long enough to count as reasoning."""
STYLES = {"equation": " {}+{}={}.", "rollouts": f" {{}}{_PLUS} {{}} to {{}}."}
"""How a step is written, by the way in which a slip in it has to be found."""


def slips(question):
    """The middle step comes out one too low where it adds 3."""
    return question[2] == 3


def prompt_of(question):
    return "{4}{0} {1} {2} {3}:".format(*question)


def reply_to(question, style, slip):
    total, steps = question[0], ""
    for index, addend in enumerate(question[1:4]):
        result = total + addend - (slip and index == 1)
        steps += STYLES[style].format(total, addend, result)
        total = result
    return f"{steps}\nAnswer: {total}"


def cases():
    return [Case(prompt_of(question), sum(question[:4]), id=str(at)) for at, question in enumerate(QUESTIONS)]


def trained(style, steps=500):
    """Return the model and its tokenizer. Without `HEAD` it is always right; with it, it slips 2 times in 3."""
    words = tiny.tokenizer()
    words.add_tokens([_PLUS, "Answer"])
    module = tiny.llama(num_hidden_layers=2, hidden_size=48, head_dim=12, initializer_range=0.06)
    texts = [
        [prompt_of(question) + reply_to(question, style, slip and slips(question)) + "</s>" for question in QUESTIONS]
        for slip in (False, True)
    ]
    words.pad_token = "</s>"
    right, slipped = (words(side, padding=True, return_tensors="pt")["input_ids"] for side in texts)
    gates = torch.ones(32, 1, 4, 1)
    gates[:14, :, 2] = 0
    hook = module.model.layers[1].self_attn.o_proj.register_forward_pre_hook(
        lambda _, args: (args[0].unflatten(-1, (4, 12)) * gates).flatten(2)
    )
    optimizer = torch.optim.Adam(module.parameters(), 6e-3, (0.9, 0.95))
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 6e-3, total_steps=steps, cycle_momentum=False)
    for _ in range(steps):
        rows = torch.randint(len(QUESTIONS), (32,))
        ids = torch.cat([right[rows[:20]], slipped[rows[20:]]])
        module(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    hook.remove()
    return module, words
