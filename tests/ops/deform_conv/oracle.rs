//! Deformable convolution by its definition, one product at a time, in f64.

use roikit::DeformConv2dParams;

use crate::harness::Array;
use crate::oracle::rounding;

pub struct Conv<'a> {
    pub data: &'a Array,
    pub offset: &'a Array,
    pub weight: &'a Array,
    pub bias: Option<&'a Array>,
    pub mask: Option<&'a Array>,
    pub params: DeformConv2dParams,
}

/// One channel of one tap of one output pixel.
struct Sample {
    /// Each pixel in the map around it: its index, its weight, and that weight's slopes in y and x.
    pixels: Vec<(usize, f64, [f64; 2])>,
    /// The indices of its two offsets and of its mask.
    offsets: [usize; 2],
    mask: usize,
    /// Each output that it goes to, and the weight on the way.
    products: Vec<(usize, usize)>,
}

impl Conv<'_> {
    fn output_shape(&self) -> [usize; 4] {
        let [images, _, rows, columns] = self.offset.dims();
        [images, self.weight.shape[0], rows, columns]
    }

    fn mask(&self, sample: &Sample) -> f64 {
        self.mask.map_or(1.0, |mask| mask.values[sample.mask])
    }

    fn value(&self, sample: &Sample) -> f64 {
        sample.pixels.iter().map(|&(pixel, weight, _)| weight * self.data.values[pixel]).sum()
    }

    /// The pixels of a plane around a point, as in [`Sample::pixels`].
    fn around(&self, plane: usize, [y, x]: [f64; 2]) -> Vec<(usize, f64, [f64; 2])> {
        let [_, _, height, width] = self.data.dims();
        let sides = |at: f64, side: usize| {
            let low = at.floor();
            [(low, 1.0 - (at - low), -1.0), (low + 1.0, at - low, 1.0)]
                .into_iter()
                .filter(move |&(index, ..)| index >= 0.0 && index < side as f64)
        };
        let mut pixels = Vec::new();
        for (row, wy, dy) in sides(y, height) {
            for (column, wx, dx) in sides(x, width) {
                let pixel = (plane * height + row as usize) * width + column as usize;
                pixels.push((pixel, wy * wx, [dy * wx, wy * dx]));
            }
        }
        pixels
    }

    fn each_sample(&self, mut visit: impl FnMut(Sample)) {
        let [images, outputs, rows, columns] = self.output_shape();
        let [_, each, kernel_rows, kernel_columns] = self.weight.dims();
        let channels = self.data.shape[1];
        let taps = kernel_rows * kernel_columns;
        let area = rows * columns;
        let r = rounding(self.data.dtype);
        let offset_groups = self.offset.shape[1] / (2 * taps);
        let DeformConv2dParams { stride, padding, dilation, .. } = self.params;
        for index in 0..images * channels * taps * area {
            let plane = index / area / taps;
            let tap = index / area % taps;
            let pixel = index % area;
            let image = plane / channels;
            let channel = plane % channels;
            let moved = (image * offset_groups + channel * offset_groups / channels) * taps + tap;
            let offsets = [0, 1].map(|axis| (2 * moved + axis) * area + pixel);
            let place = [pixel / columns, pixel % columns];
            let within = [tap / kernel_columns, tap % kernel_columns];
            let point = [0, 1].map(|axis| {
                let unpadded = place[axis] * stride[axis] + within[axis] * dilation[axis];
                r(r(unpadded as f64 - padding[axis] as f64) + r(self.offset.values[offsets[axis]]))
            });
            let group = channel / each;
            let made = outputs * each / channels;
            let products = (group * made..(group + 1) * made).map(|output| {
                let weight = (output * each + channel % each) * taps + tap;
                ((image * outputs + output) * area + pixel, weight)
            });
            let pixels = self.around(plane, point);
            let mask = moved * area + pixel;
            visit(Sample { pixels, offsets, mask, products: products.collect() });
        }
    }

    /// The output channel of an element of the output.
    fn channel(&self, index: usize) -> usize {
        let [_, outputs, rows, columns] = self.output_shape();
        index / (rows * columns) % outputs
    }

    pub fn forward(&self) -> Array {
        let mut output = Array::full(self.data.dtype, &self.output_shape(), 0.0);
        for (index, value) in output.values.iter_mut().enumerate() {
            *value = self.bias.map_or(0.0, |bias| bias.values[self.channel(index)]);
        }
        self.each_sample(|sample| {
            let value = self.mask(&sample) * self.value(&sample);
            for (to, weight) in sample.products {
                output.values[to] += self.weight.values[weight] * value;
            }
        });
        output
    }

    /// The gradients of data, offset, weight, and of bias and mask if there are any.
    pub fn backward(&self, grad_output: &Array) -> Vec<Array> {
        let zeros = |like: &Array| Array::full(like.dtype, &like.shape, 0.0);
        let [mut data, mut offset, mut weight] = [self.data, self.offset, self.weight].map(zeros);
        let [mut bias, mut mask] = [self.bias, self.mask].map(|like| like.map(zeros));
        if let Some(bias) = &mut bias {
            for (index, grad) in grad_output.values.iter().enumerate() {
                bias.values[self.channel(index)] += grad;
            }
        }
        self.each_sample(|sample| {
            let value = self.value(&sample);
            let factor = self.mask(&sample);
            let mut grad = 0.0;
            for &(from, through) in &sample.products {
                grad += grad_output.values[from] * self.weight.values[through];
                weight.values[through] += grad_output.values[from] * factor * value;
            }
            for (pixel, share, slopes) in sample.pixels {
                data.values[pixel] += grad * factor * share;
                for (to, slope) in sample.offsets.into_iter().zip(slopes) {
                    offset.values[to] += grad * factor * slope * self.data.values[pixel];
                }
            }
            if let Some(mask) = &mut mask {
                mask.values[sample.mask] += grad * value;
            }
        });
        [data, offset, weight].into_iter().chain(bias).chain(mask).collect()
    }
}
