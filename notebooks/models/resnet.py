"""ResNet-50 (He et al., 2015) in Flax NNX, channels last.

This is v1.5, as in microsoft/resnet-50: a bottleneck strides in its 3x3 convolution.
"""

import jax
from flax import nnx


class ConvNorm(nnx.Module):
    """A square convolution without bias, followed by batch normalization."""

    def __init__(self, inputs: int, outputs: int, size: int, stride: int = 1, *, rngs: nnx.Rngs):
        self.conv = nnx.Conv(
            inputs, outputs, (size, size), stride, padding=size // 2, use_bias=False, rngs=rngs
        )
        self.norm = nnx.BatchNorm(outputs, momentum=0.9, epsilon=1e-5, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.norm(self.conv(x))


class Bottleneck(nnx.Module):
    """A residual block that does its spatial work on a quarter of the output channels."""

    def __init__(self, inputs: int, outputs: int, stride: int, rngs: nnx.Rngs):
        width = outputs // 4
        self.reduce = ConvNorm(inputs, width, 1, rngs=rngs)
        self.spatial = ConvNorm(width, width, 3, stride, rngs=rngs)
        self.expand = ConvNorm(width, outputs, 1, rngs=rngs)
        changes_shape = stride != 1 or inputs != outputs
        self.project = ConvNorm(inputs, outputs, 1, stride, rngs=rngs) if changes_shape else None

    def __call__(self, x: jax.Array) -> jax.Array:
        skip = x if self.project is None else self.project(x)
        x = nnx.relu(self.reduce(x))
        x = nnx.relu(self.spatial(x))
        return nnx.relu(self.expand(x) + skip)


def stage(inputs: int, outputs: int, depth: int, stride: int, rngs: nnx.Rngs) -> nnx.Sequential:
    """A run of bottlenecks, of which only the first changes the shape."""
    first = Bottleneck(inputs, outputs, stride, rngs)
    rest = [Bottleneck(outputs, outputs, 1, rngs) for _ in range(depth - 1)]
    return nnx.Sequential(first, *rest)


class ResNet50(nnx.Module):
    """An image classifier. Call `eval()` before inference to use the running statistics."""

    def __init__(self, rngs: nnx.Rngs, *, num_classes: int = 1000):
        self.stem = ConvNorm(3, 64, 7, stride=2, rngs=rngs)
        self.stages = nnx.List(
            [
                stage(64, 256, depth=3, stride=1, rngs=rngs),
                stage(256, 512, depth=4, stride=2, rngs=rngs),
                stage(512, 1024, depth=6, stride=2, rngs=rngs),
                stage(1024, 2048, depth=3, stride=2, rngs=rngs),
            ]
        )
        self.head = nnx.Linear(2048, num_classes, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        """Map images [batch, height, width, 3] to logits [batch, classes]."""
        x = nnx.relu(self.stem(images))
        x = nnx.max_pool(x, (3, 3), strides=(2, 2), padding=((1, 1), (1, 1)))
        for blocks in self.stages:
            x = blocks(x)
        return self.head(x.mean(axis=(1, 2)))
