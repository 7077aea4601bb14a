"""The block that the transformers share."""

from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    """A transformer layer: self-attention and an MLP, each after a LayerNorm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.project = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def split(self, x: Tensor) -> tuple[Tensor, ...]:
        qkv: Tensor = self.qkv(self.norm(x))
        return qkv.reshape(x.shape[0], x.shape[1], 3, self.heads, -1).permute(2, 0, 3, 1, 4).unbind()

    def finish(self, x: Tensor, attended: Tensor) -> Tensor:
        x = x + self.project(attended.transpose(1, 2).flatten(2))
        output: Tensor = x + self.mlp(x)
        return output

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.split(x)
        return self.finish(x, functional.scaled_dot_product_attention(query, key, value))
