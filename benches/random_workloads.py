"""The workloads of the random search. A row's name, `OPERATOR SEED.INDEX`, is all it takes to draw
the same shape again, in any environment.
"""

from __future__ import annotations

import math
import random

from workloads import HEADS, ROI_ALIGN, Conv, Pooling

# These keep the slowest peer's call within about a second.
MAX_ELEMENTS = 16e6
MAX_SAMPLES = 20e6
MAX_PRODUCTS = 1e9

DTYPES = {
    "roi_align": ["float32"] * 5 + ["float16", "float64", "uint8"],
    "crop_and_resize": ["float32"] * 4 + ["float16", "uint8"],
    "deform_conv": ["float32"] * 6 + ["float16", "float64"],
}
OTHER_DTYPES = ["float32"] * 5 + ["float16"]


class Draws(random.Random):
    def size(self, low: int, high: int) -> int:
        """Each order of magnitude is as likely as any other."""
        return int(math.exp(self.uniform(math.log(low), math.log(high + 1))))

    def channels(self, high: int = 4096) -> int:
        """Half the time a power of two, as in most models."""
        count = self.size(1, high)
        return count if self.random() < 0.5 else 1 << round(math.log2(count))

    def map_size(self, high: int) -> tuple[int, int]:
        """One map in five is thin."""
        if self.random() < 0.2:
            return tuple(self.sample([self.size(1, 4), self.size(1, 40 * high)], 2))
        side = self.size(2, high)
        return side, self.size(max(1, side // 2), 2 * side)


def random_pooling(row: str) -> Pooling:
    operator = row.split()[0]
    draws = Draws(row)
    while True:
        rows = draws.choice([1, 2, 3, 7, 7, 14, draws.size(1, 128)])
        is_square = operator in ("deform_pool", "pyramid") or draws.random() < 0.7
        cols = rows if is_square else draws.size(1, 64)
        is_sensitive = operator in ("roi_align", "deform_pool") and draws.random() < 0.2
        channels = draws.channels()
        groups = rows * cols if is_sensitive else 1
        size = draws.map_size(2000)
        side = draws.size(1, max(size))
        work = Pooling(
            shape=(draws.choice([1, 1, 2, draws.size(1, 64)]), channels * groups, *size),
            num_rois=draws.size(1, 100_000),
            pooled=rows,
            spatial_scale=1.0,
            sampling_ratio=draws.choice([1, 2, 4] if operator == "deform_pool" else [0, 1, 2, 2]),
            side=(side / draws.choice([1, 2, 8]), side),
            dtype=draws.choice(DTYPES.get(operator, OTHER_DTYPES)),
            pooled_cols=cols,
            past_line=draws.choice([None, None, 0, 16, 32, 48]),
            position_sensitive=is_sensitive,
            classes=draws.choice([1, 1, channels]) if operator == "deform_pool" else 1,
        )
        samples = [
            work.sampling_ratio * bins or min(1.5 * side, pixels) + bins
            for bins, pixels in zip(work.bins, size)
        ]
        if (
            work.shape[1] <= 4096
            and math.prod(work.shape) <= MAX_ELEMENTS
            and work.num_rois * channels * math.prod(samples) <= MAX_SAMPLES
        ):
            return work


def random_head(row: str) -> Pooling:
    """One of the detector heads, with each of its sizes changed."""
    draws = Draws(row)
    head = ROI_ALIGN[draws.choice(HEADS)]
    images, channels, *size = head.shape
    zoom, stretch = draws.uniform(0.3, 1.2), draws.uniform(0.5, 1.5)
    channels = draws.choice([channels, channels // 2, draws.channels(channels)])
    return head._replace(
        shape=(images, channels, *(round(zoom * side) for side in size)),
        num_rois=draws.choice([head.num_rois, draws.size(2, 2 * head.num_rois)]),
        pooled=draws.choice([head.pooled, draws.size(2, 14)]),
        sampling_ratio=4 if row.startswith("deform_pool") else draws.choice([0, 2, 2]),
        side=(stretch * head.side[0], stretch * head.side[1]),
        past_line=draws.choice([None, 0]),
    )


def random_conv(row: str) -> Conv:
    draws = Draws(row)
    while True:
        channels = draws.channels()
        divisors = [count for count in range(1, channels + 1) if channels % count == 0]
        groups = draws.choice([1, 1, channels, draws.choice(divisors)])
        outputs = draws.choice([channels // groups, draws.channels(max(1, 1024 // groups))])
        work = Conv(
            shape=(draws.choice([1, 1, 2, draws.size(1, 32)]), channels, *draws.map_size(600)),
            out_channels=outputs * groups,
            offset_groups=draws.choice([1, 1, draws.choice(divisors)]),
            groups=groups,
            kernel=draws.choice([1, 3, 3, 3, 3, 5, 7]),
            dtype=draws.choice(DTYPES["deform_conv"]),
        )
        samples = math.prod(work.shape) * work.kernel**2
        output = math.prod(work.shape) // channels * work.out_channels
        weights = channels * outputs * work.kernel**2
        if max(4 * samples, output, weights) <= MAX_ELEMENTS and samples * outputs <= MAX_PRODUCTS:
            return work
