//! Multi-scale deformable attention as `transformers` defines it, one sample at a time.

use roikit::DType;

use crate::harness::Array;

/// One of the four pixels around a point.
struct Corner {
    /// The index in the value of its first channel, if it is on the level.
    first: Option<usize>,
    weight: f64,
    /// The derivatives of that weight by the location's x and y.
    slopes: [f64; 2],
}

/// `grid_sample`'s position for the grid `2 * location - 1`, in the type that it is computed in.
fn position(location: f64, size: f64, dtype: DType) -> f64 {
    if dtype == DType::F64 {
        return (2.0 * location - 1.0 + 1.0).mul_add(size / 2.0, -0.5);
    }
    (2.0 * location as f32 - 1.0 + 1.0).mul_add(size as f32 / 2.0, -0.5).into()
}

/// Calls `visit(point, first index in the output, corner)` for each corner of each point. `inputs`
/// are the value, the locations, the weights and the shapes.
fn for_each_corner(inputs: &[Array], skips: bool, mut visit: impl FnMut(usize, usize, Corner)) {
    let [value, locations, weights, shapes] = inputs else { panic!("four inputs") };
    let [_, pixels, heads, channels] = value.dims();
    let [_, queries, _, levels, points] = weights.shape[..] else { panic!("five dimensions") };
    for point in 0..weights.values.len() {
        let level = point / points % levels;
        let row = point / points / levels;
        let head = row % heads;
        let image = row / heads / queries;
        let columns = shapes.shape[1];
        let (earlier, own) = shapes.values.split_at(columns * level);
        let start = match columns {
            3 => own[2],
            _ => earlier.chunks(2).map(|sides| sides[0] * sides[1]).sum(),
        };
        let [height, width] = [own[0], own[1]];
        let x = position(locations.values[2 * point], width, value.dtype);
        let y = position(locations.values[2 * point + 1], height, value.dtype);
        let is_near = |at: f64, size: f64| size > 0.0 && (-1.0..size).contains(&at);
        if skips && !(is_near(x, width) && is_near(y, height)) {
            continue;
        }
        for (right, down) in [(0.0, 0.0), (1.0, 0.0), (0.0, 1.0), (1.0, 1.0)] {
            let share = |at: f64, far: f64| {
                let fraction = at - at.floor();
                if far == 1.0 { fraction } else { 1.0 - fraction }
            };
            let (column, line) = (x.floor() + right, y.floor() + down);
            let on_level = (0.0..width).contains(&column) && (0.0..height).contains(&line);
            let first = on_level.then(|| {
                let pixel = image * pixels + (start + line * width + column) as usize;
                (pixel * heads + head) * channels
            });
            let slopes = [
                (2.0 * right - 1.0) * width * share(y, down),
                (2.0 * down - 1.0) * height * share(x, right),
            ];
            let weight = share(x, right) * share(y, down);
            visit(point, row * channels, Corner { first, weight, slopes });
        }
    }
}

pub fn forward(inputs: &[Array], skips: bool) -> Array {
    let [value, _, weights, _] = inputs else { panic!("four inputs") };
    let [images, _, heads, channels] = value.dims();
    let mut output = Array::full(value.dtype, &[images, weights.shape[1], heads * channels], 0.0);
    for_each_corner(inputs, skips, |point, out, corner| {
        for channel in 0..channels {
            let pixel = corner.first.map_or(0.0, |first| value.values[first + channel]);
            output.values[out + channel] += weights.values[point] * corner.weight * pixel;
        }
    });
    output
}

/// The gradients of the value, the locations and the weights.
pub fn backward(grad_output: &Array, inputs: &[Array], skips: bool) -> Vec<Array> {
    let [value, locations, weights, _] = inputs else { panic!("four inputs") };
    let [mut by_value, mut by_location, mut by_weight] =
        [value, locations, weights].map(|like| Array::full(like.dtype, &like.shape, 0.0));
    for_each_corner(inputs, skips, |point, out, corner| {
        let attention = weights.values[point];
        let mut dot = 0.0;
        for channel in 0..value.shape[3] {
            let grad = grad_output.values[out + channel];
            dot += grad * corner.first.map_or(0.0, |first| value.values[first + channel]);
            if let Some(first) = corner.first {
                by_value.values[first + channel] += attention * corner.weight * grad;
            }
        }
        by_weight.values[point] += corner.weight * dot;
        for (axis, slope) in corner.slopes.into_iter().enumerate() {
            by_location.values[2 * point + axis] += attention * slope * dot;
        }
    });
    vec![by_value, by_location, by_weight]
}
