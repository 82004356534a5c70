"""Trains a small character-level transformer four times: one healthy run, and three with a common fault."""

import math
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from torchember.ember import torchEmber

EPOCHS, STEPS_PER_EPOCH, VALIDATION_BATCH_COUNT = 6, 50, 3
TOTAL_STEPS = EPOCHS * STEPS_PER_EPOCH
VOCABULARY_SIZE, PADDING_ID = 128, 0


@dataclass(frozen=True, kw_only=True)
class DemoConfig:
    lr: float = 3e-3
    # Subtracted from one block's hidden biases at each step, to simulate a regularizer with a sign error.
    bias_decay: float = 0.0
    # The step in which one sample is left-padded. If it is set, the model has a `PrefixMean` layer.
    padded_step: int | None = None
    width: int = 64
    blocks: int = 4
    context: int = 48
    batch_size: int = 16


RUN_CONFIGS = {
    "healthy": DemoConfig(),
    "lr-too-high": DemoConfig(lr=0.5),
    "dead-relus": DemoConfig(bias_decay=0.04),
    "left-padding": DemoConfig(padded_step=230),
}


class Attention(nn.Module):
    def __init__(self, width: int, head_count: int = 4) -> None:
        super().__init__()
        self.head_count = head_count
        self.qkv = nn.Linear(width, 3 * width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # q, k and v each have shape (batch, head, time, head_width).
        q, k, v = self.qkv(x).unflatten(-1, (3, self.head_count, -1)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2 = nn.LayerNorm(width), Attention(width), nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            OrderedDict(up=nn.Linear(width, 4 * width), act=nn.ReLU(), down=nn.Linear(4 * width, width))
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        return x + self.mlp(self.norm2(x))


class PrefixMean(nn.Module):
    """Averages the tokens up to each position, without padding. For a left-padded sample, it divides zero by zero."""

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        mask = (tokens != PADDING_ID).unsqueeze(-1)
        return (x * mask).cumsum(1) / mask.cumsum(1)


class TinyGPT(nn.Module):
    def __init__(self, config: DemoConfig) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY_SIZE, config.width)
        self.position = nn.Embedding(config.context, config.width)
        self.prefix_mean = None if config.padded_step is None else PrefixMean()
        self.blocks = nn.Sequential(*(Block(config.width) for _ in range(config.blocks)))
        self.norm = nn.LayerNorm(config.width)
        self.head = nn.Linear(config.width, VOCABULARY_SIZE)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embed(tokens) + self.position(torch.arange(tokens.shape[1]))
        if self.prefix_mean is not None:
            x = x + self.prefix_mean(x, tokens)
        return self.head(self.norm(self.blocks(x)))


def train_demo_run(name: str, config: DemoConfig, logdir: str | None, on_step: Callable[[float], None]) -> str:
    """Train on the Python language reference, calling `on_step(loss)` after each step. Return the run's name."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "ignore")))
    training_data, validation_data = text.tensor_split([len(text) * 9 // 10])
    torch.manual_seed(0)
    model = TinyGPT(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=config.lr)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, _compute_lr_multiplier)

    def compute_batch_loss(data: Tensor, is_padded: bool = False) -> Tensor:
        starts = torch.randint(len(data) - config.context - 1, (config.batch_size, 1))
        window = data[starts + torch.arange(config.context + 1)]
        if is_padded:
            window[config.batch_size // 3, :4] = PADDING_ID
        return F.cross_entropy(model(window[:, :-1]).flatten(0, 1), window[:, 1:].flatten())

    with torchEmber(model, f"demo/{name}", logdir, config=asdict(config), tags="demo") as te:
        for epoch in range(EPOCHS):
            te.mark(epoch=epoch)
            model.train()
            for step in range(epoch * STEPS_PER_EPOCH, (epoch + 1) * STEPS_PER_EPOCH):
                loss = compute_batch_loss(training_data, step == config.padded_step)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                scheduler.step()
                with torch.no_grad():
                    model.get_parameter("blocks.2.mlp.up.bias").sub_(config.bias_decay)
                te.log(loss=loss)
                on_step(loss.item())
            model.eval()
            with torch.no_grad():
                for _ in range(VALIDATION_BATCH_COUNT):
                    te.log(loss=compute_batch_loss(validation_data))
    return te.name


def _compute_lr_multiplier(step: int) -> float:
    """Return the learning rate multiplier: a linear warmup over 20 steps, then cosine decay to 0.1."""
    return min((step + 1) / 20, 0.55 + 0.45 * math.cos(math.pi * step / TOTAL_STEPS))
