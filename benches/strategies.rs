//! Times ROIAlign under each CPU strategy, which only the Rust API can force, and counts its scratch.
//! The benchmark's `sweep` suite runs it, and so does `tools/fit_costs.py`.
//!
//! Each line of input is a job: direction, layout, dtype, instruction set, seconds, the map's shape,
//! the pooled side, the scale, the sampling ratio and the rois. Each line of output is a JSON object.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use roikit::testing::{CostFactor, Strategy, Tuning, last_cost_quantities, last_dispatch};
use roikit::{Element, Isa, Options, RoiAlignParams, Tensor, TensorMut, f16};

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

/// `len` elements from a cache line on, in huge pages as NumPy's are.
fn buffer<T: Element>(storage: &mut Vec<T>, len: usize, value: T) -> &mut [T] {
    storage.reserve(len + 64);
    roikit::advise_huge_pages(storage.as_mut_ptr().cast(), len * size_of::<T>());
    storage.resize(len + 64, value);
    let skip = storage.as_ptr().align_offset(64);
    &mut storage[skip..][..len]
}

fn run<T: Element>(words: &[&str], value: T) {
    let (forward, nhwc) = (words[0] == "forward", words[1] == "NHWC");
    let isa = *Isa::ALL.iter().find(|isa| isa.name() == words[3]).expect("an instruction set");
    let numbers: Vec<f64> = words[4..].iter().map(|word| word.parse().expect("a number")).collect();
    let (&[seconds, n, c, h, w, side, scale, ratio], rois) = numbers.split_first_chunk().unwrap();
    let params =
        RoiAlignParams::new([side as usize; 2]).spatial_scale(scale).sampling_ratio(ratio as usize);
    let rois = Tensor::new(rois, &[rois.len() / 5, 5]).unwrap();
    let mut shapes = [[n, c, h, w], [rois.shape()[0] as f64, c, side, side]];
    if !forward {
        shapes.reverse();
    }
    let [from, to] = shapes.map(|[n, c, h, w]| {
        if nhwc { [n, h, w, c] } else { [n, c, h, w] }.map(|size| size as usize)
    });
    let (mut first, mut second) = (Vec::new(), Vec::new());
    let source = buffer(&mut first, from.iter().product(), value);
    let source =
        if nhwc { Tensor::nhwc(source, from) } else { Tensor::new(source, &from) }.unwrap();
    let target = buffer(&mut second, to.iter().product(), value);

    // Returns its seconds.
    let mut call = |strategy, itemize_costs| {
        let tuning = Tuning { strategy, itemize_costs, ..Tuning::default() };
        let options = Options::default().isa(isa).tuning(tuning);
        let target = if nhwc { TensorMut::nhwc(target, to) } else { TensorMut::new(target, &to) };
        let start = Instant::now();
        match forward {
            true => roikit::roi_align(source, rois, &params, target.unwrap(), &options),
            false => {
                roikit::roi_align_backward(source, None, rois, &params, target.ok(), None, &options)
            }
        }
        .unwrap();
        start.elapsed().as_secs_f64()
    };
    let scratch = peak_bytes(|| _ = call(None, false));
    let mut times = vec![(None, call(None, false))];
    let chosen = Strategy::ALL.iter().find(|&&strategy| last_dispatch().used(strategy)).unwrap();
    for &strategy in Strategy::ALL.iter().filter(|&strategy| strategy != chosen) {
        let time = call(Some(strategy), false);
        if last_dispatch().used(strategy) && time < 5.0 * times[0].1 + 1e-3 {
            times.push((Some(strategy), time));
        }
    }
    // In turns, so that a slow spell of the machine falls on all of them.
    let (start, mut turns) = (Instant::now(), 0);
    while turns < 2 || start.elapsed().as_secs_f64() < seconds {
        for (strategy, best) in &mut times {
            *best = best.min(call(*strategy, false)).min(call(*strategy, false));
        }
        turns += 1;
    }
    let entry = |(strategy, time): &(Option<Strategy>, f64)| {
        format!(r#""{:?}": {}"#, strategy.unwrap_or(*chosen), time * 1e3)
    };
    let ms = times.iter().map(entry).collect::<Vec<_>>().join(", ");
    // For each strategy, each factor's name, its present cycles, and how many of it were counted.
    let costs = times.iter().map(|&(strategy, _)| {
        call(strategy, true);
        let terms = CostFactor::ALL.iter().zip(last_cost_quantities());
        let terms =
            terms.map(|(factor, count)| format!(r#"["{factor:?}", {}, {count}]"#, factor.cycles()));
        format!(
            r#""{:?}": [{}]"#,
            strategy.unwrap_or(*chosen),
            terms.collect::<Vec<_>>().join(", ")
        )
    });
    let costs = costs.collect::<Vec<_>>().join(", ");
    println!(
        r#"{{"chosen": "{chosen:?}", "scratch": {scratch}, "ms": {{{ms}}}, "costs": {{{costs}}}}}"#
    );
}

fn main() {
    for line in std::io::stdin().lines() {
        let line = line.unwrap();
        let words: Vec<&str> = line.split_whitespace().collect();
        match words[2] {
            "float16" => run(&words, f16::ONE),
            "float32" => run(&words, 1f32),
            "float64" => run(&words, 1f64),
            dtype => panic!("no such dtype: {dtype}"),
        }
    }
}
