//! Times the pooling operators under each CPU strategy, which only the Rust API can force, and counts
//! their scratch. `harness/strategies.py` writes its input, a job on each line, and reads its output, a
//! JSON object for each.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use roikit::testing::{CostFactor, Strategy, Tuning, last_cost_quantities, last_dispatch};
use roikit::{
    CropAndResizeParams, DeformPsroiPoolParams, Element, Isa, Options, Result, RoiAlignMode,
    RoiAlignParams, RoiAlignRotatedParams, Tensor, TensorMut, f16,
};

static LIVE: AtomicUsize = AtomicUsize::new(0);
static PEAK: AtomicUsize = AtomicUsize::new(0);

struct Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        PEAK.fetch_max(LIVE.fetch_add(layout.size(), Relaxed) + layout.size(), Relaxed);
        // SAFETY: the layout is passed on unchanged, so its size is not zero.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, data: *mut u8, layout: Layout) {
        LIVE.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the block came from `System` in `alloc`, with this layout.
        unsafe { System.dealloc(data, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The most bytes that a call holds. It runs on a new thread, which has kept nothing from another.
fn peak_bytes(call: impl FnOnce() + Send) -> usize {
    let before = LIVE.load(Relaxed);
    PEAK.store(before, Relaxed);
    std::thread::scope(|scope| scope.spawn(call).join().unwrap());
    PEAK.load(Relaxed) - before
}

/// An array in huge pages, as NumPy's are.
struct Array<T> {
    storage: Vec<T>,
    shape: [usize; 4],
    is_nhwc: bool,
    /// Bytes from a cache line to the first element.
    past_line: usize,
}

impl<T: Element> Array<T> {
    fn new(shape: [usize; 4], is_nhwc: bool, past_line: usize, value: T) -> Self {
        let len = shape.iter().product::<usize>() + 64;
        let mut storage = Vec::<T>::with_capacity(len);
        roikit::advise_huge_pages(storage.as_mut_ptr().cast(), len * size_of::<T>());
        storage.resize(len, value);
        Self { storage, shape, is_nhwc, past_line }
    }

    fn elements(&self) -> std::ops::Range<usize> {
        let skip = self.storage.as_ptr().align_offset(64) + self.past_line / size_of::<T>();
        skip..skip + self.shape.iter().product::<usize>()
    }

    fn input(&self) -> Result<Tensor<'_>> {
        let [n, c, h, w] = self.shape;
        let data = &self.storage[self.elements()];
        if self.is_nhwc { Tensor::nhwc(data, [n, h, w, c]) } else { Tensor::new(data, &self.shape) }
    }

    fn output(&mut self) -> Result<TensorMut<'_>> {
        let [n, c, h, w] = self.shape;
        let elements = self.elements();
        match self.is_nhwc {
            true => TensorMut::nhwc(&mut self.storage[elements], [n, h, w, c]),
            false => TensorMut::new(&mut self.storage[elements], &self.shape),
        }
    }
}

/// One pass of one operator, with its tensors.
struct Job<'a, T> {
    operator: &'a str,
    /// `forward`, `backward` for the map's gradient, or `coordinates` for that of the boxes or offsets.
    pass: &'a str,
    params: RoiAlignParams,
    map: Array<T>,
    bins: Array<T>,
    result: Array<T>,
    /// The boxes, as the operator takes them.
    rois: Vec<f32>,
    /// The images of crops, and the offsets of deformable pooling.
    images: Vec<i32>,
    offsets: Array<f32>,
    coordinates: Vec<f32>,
}

impl<'a, T: Element> Job<'a, T> {
    fn new([operator, pass, layout]: [&'a str; 3], numbers: &[f32], value: T) -> Self {
        let (&[scale, ref sizes @ ..], rois) = numbers.split_first_chunk::<12>().unwrap();
        let [boxes, n, c, h, w, rows, cols, ratio, groups, classes, past_line] =
            sizes.map(|size| size as usize);
        let (images, rois) = match operator {
            "crop_and_resize" => rois.split_at(boxes),
            _ => (&[][..], rois),
        };
        let params = RoiAlignParams::new([rows, cols])
            .spatial_scale(scale.into())
            .sampling_ratio(ratio)
            .position_sensitive(groups > 1);
        let [map, bins] = [[n, c, h, w], [boxes, c / groups, rows, cols]];
        let [result, map, bins] = [if pass == "forward" { bins } else { map }, map, bins]
            .map(|shape| Array::new(shape, layout == "NHWC", past_line, value));
        let moved = if operator == "deform_pool" { boxes } else { 0 };
        let mut offsets = Array::new([moved, 2 * classes, rows, cols], false, 0, 0.0);
        offsets.storage.iter_mut().zip(1u32..).for_each(|(offset, i)| {
            *offset = 1.4 * (i.wrapping_mul(i) as f32).sin();
        });
        Self {
            operator,
            pass,
            params,
            map,
            bins,
            result,
            coordinates: vec![0.0; if moved > 0 { offsets.elements().len() } else { rois.len() }],
            rois: rois.into(),
            images: images.iter().map(|&image| image as i32).collect(),
            offsets,
        }
    }

    fn call(&mut self, options: &Options) -> Result<()> {
        let boxes = self.bins.shape[0];
        let rois = Tensor::new(&self.rois, &[boxes, self.rois.len() / boxes])?;
        let [map, bins] = [self.map.input()?, self.bins.input()?];
        let offsets = self.offsets.input()?;
        let shape = if offsets.is_empty() { rois.shape() } else { offsets.shape() };
        let (by_map, by_coordinates) = match self.pass {
            "coordinates" => (None, Some(TensorMut::new(&mut self.coordinates, shape)?)),
            _ => (Some(self.result.output()?), None),
        };
        let (output, by_map) = if self.pass == "forward" { (by_map, None) } else { (None, by_map) };
        let RoiAlignParams { pooled_size, spatial_scale, sampling_ratio, .. } = self.params;
        match self.operator {
            "crop_and_resize" => {
                let params = &CropAndResizeParams::new(pooled_size);
                let images = Tensor::new(&self.images, &[boxes])?;
                match output {
                    Some(to) => roikit::crop_and_resize(map, rois, images, params, to, options),
                    None => roikit::crop_and_resize_backward(
                        bins,
                        Some(map),
                        rois,
                        images,
                        params,
                        by_map,
                        by_coordinates,
                        options,
                    ),
                }
            }
            "deform_pool" => {
                let params = &DeformPsroiPoolParams::new(pooled_size)
                    .spatial_scale(spatial_scale)
                    .sample_per_part(sampling_ratio)
                    .group_size(if self.params.position_sensitive { pooled_size[0] } else { 1 })
                    .trans_std(0.1);
                let offsets = Some(offsets);
                match output {
                    Some(to) => roikit::deform_psroi_pool(map, rois, offsets, params, to, options),
                    None => roikit::deform_psroi_pool_backward(
                        bins,
                        Some(map),
                        rois,
                        offsets,
                        params,
                        by_map,
                        None,
                        by_coordinates,
                        options,
                    ),
                }
            }
            "roi_align_rotated" => {
                let params = &RoiAlignRotatedParams::new(pooled_size)
                    .spatial_scale(spatial_scale)
                    .sampling_ratio(sampling_ratio);
                match output {
                    Some(to) => roikit::roi_align_rotated(map, rois, params, to, options),
                    None => roikit::roi_align_rotated_backward(
                        bins, None, rois, params, by_map, None, options,
                    ),
                }
            }
            operator => {
                let is_max = operator == "roi_align_max";
                let params = &self.params.mode(if is_max {
                    RoiAlignMode::OnnxMax
                } else {
                    RoiAlignMode::Avg
                });
                match output {
                    Some(to) => roikit::roi_align(map, rois, params, to, options),
                    None => roikit::roi_align_backward(
                        bins,
                        Some(map),
                        rois,
                        params,
                        by_map,
                        by_coordinates,
                        options,
                    ),
                }
            }
        }
    }
}

fn run<T: Element>(words: &[&str], value: T) {
    let (&[operator, pass, layout, _, isa, seconds], numbers) = words.split_first_chunk().unwrap();
    let isa = *Isa::ALL.iter().find(|each| each.name() == isa).expect("an instruction set");
    let seconds: f64 = seconds.parse().expect("a number");
    let numbers: Vec<f32> = numbers.iter().map(|word| word.parse().expect("a number")).collect();
    let mut job = Job::new([operator, pass, layout], &numbers, value);
    // Returns its seconds.
    let mut call = |strategy| {
        let options = Options::default().isa(isa).tuning(Tuning { strategy, ..Tuning::default() });
        let start = Instant::now();
        job.call(&options).unwrap();
        start.elapsed().as_secs_f64()
    };
    let scratch = peak_bytes(|| _ = call(None));
    let usual = call(None);
    let chosen = Strategy::ALL.iter().find(|&&strategy| last_dispatch().used(strategy)).unwrap();
    let mut trials = Vec::new();
    for &strategy in Strategy::ALL {
        let time = call(Some(strategy));
        if last_dispatch().used(strategy) {
            trials.push((strategy, time, last_cost_quantities()));
        }
    }
    // In turns, so that a slow spell of the machine falls on all of them. The hopeless get no more.
    let (start, mut turns) = (Instant::now(), 0);
    while turns < 2 || start.elapsed().as_secs_f64() < seconds {
        for (strategy, best, _) in trials.iter_mut().filter(|trial| trial.1 < 4.0 * usual + 1e-3) {
            *best = best.min(call(Some(*strategy)));
        }
        turns += 1;
    }
    let trials = trials.iter().map(|(strategy, time, quantities)| {
        format!(r#""{strategy:?}": {{"ms": {}, "quantities": {quantities:?}}}"#, time * 1e3)
    });
    let factors = CostFactor::ALL.iter().map(|each| format!(r#""{each:?}": {}"#, each.cycles()));
    println!(
        r#"{{"chosen": "{chosen:?}", "scratch": {scratch}, "trials": {{{}}}, "factors": {{{}}}}}"#,
        trials.collect::<Vec<_>>().join(", "),
        factors.collect::<Vec<_>>().join(", "),
    );
}

fn main() {
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let words: Vec<&str> = line.split_whitespace().collect();
        match words[3] {
            "float16" => run(&words, f16::ONE),
            "float32" => run(&words, 1f32),
            "float64" => run(&words, 1f64),
            dtype => panic!("no such dtype: {dtype}"),
        }
    }
}
