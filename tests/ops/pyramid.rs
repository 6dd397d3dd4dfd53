//! Multi-scale ROIAlign's entry in the shared tester, its choice of map, and its refusals.

use roikit::DType::{F32, F64, I64, U8};
use roikit::ErrorKind::{self, InvalidArgument, InvalidType};
use roikit::{
    DType, MultiScaleRoiAlignParams, Options, Result, RoiAlignParams, Tensor, TensorMut,
    multi_scale_roi_align, multi_scale_roi_align_backward,
};

use crate::harness::{
    Array, Call, Cpu, Operator, Plan, Rng, assert_inputs_refused, operator_tests,
};
use crate::{oracle, roi_align};

pub const SCALES: &[f64] = &[1.0, 0.5, 0.25, 0.125];

#[derive(Clone)]
pub struct Case {
    /// The shape of the first map. The others shrink with their scales.
    pub shape: [usize; 4],
    pub rois: Array,
    pub levels: Option<Array>,
    pub params: MultiScaleRoiAlignParams<'static>,
}

impl std::fmt::Debug for Case {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let rois = &self.rois.shape;
        let levels = self.levels.as_ref().map(|levels| levels.dtype);
        write!(f, "first map {:?}, rois {rois:?}, levels {levels:?}, {:?}", self.shape, self.params)
    }
}

impl Case {
    /// The rule is scaled down with the maps, so that boxes reach every level.
    pub fn scattered(
        shape: [usize; 4],
        count: usize,
        params: MultiScaleRoiAlignParams<'static>,
    ) -> Self {
        let first = RoiAlignParams::new([1, 1]).spatial_scale(params.spatial_scales[0]);
        let rois = roi_align::Case::scattered(shape, count, first).rois;
        Self { shape, rois, levels: None, params: params.canonical_scale(5.0).canonical_level(1) }
    }

    pub fn with_levels(self, dtype: DType, maps: usize) -> Self {
        let levels = Array::from_fn(dtype, &self.rois.shape[..1], |row| (row % maps) as f64);
        Self { levels: Some(levels), ..self }
    }

    /// The maps, the boxes and the levels among a call's inputs.
    fn split<'a, T>(&self, inputs: &'a [T]) -> (&'a [T], &'a T, Option<&'a T>) {
        let (maps, rest) = inputs.split_at(self.maps());
        (maps, &rest[0], rest.get(1))
    }
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        let [images, channels, height, width] = self.shape;
        let scales = self.params.spatial_scales;
        let maps = scales.iter().zip(10..).map(|(scale, seed)| {
            let side = |first: usize| (first as f64 * scale / scales[0]).ceil() as usize;
            Array::random(dtype, &[images, channels, side(height), side(width)], seed)
        });
        maps.chain([self.rois.clone()]).chain(self.levels.clone()).collect()
    }

    fn maps(&self) -> usize {
        self.params.spatial_scales.len()
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        let (maps, rois, levels) = self.split(inputs);
        oracle::pyramid::multi_scale_roi_align(maps, rois, levels, &self.params)
    }

    fn oracle_backward(&self, grad_output: &Array, inputs: &[Array]) -> Vec<Array> {
        let (maps, rois, levels) = self.split(inputs);
        let mut grads = oracle::pyramid::multi_scale_roi_align_backward(
            grad_output,
            maps,
            rois,
            levels,
            &self.params,
        );
        grads.push(Array::full(rois.dtype, &rois.shape, 0.0));
        grads
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        let (maps, &rois, levels) = self.split(inputs);
        multi_scale_roi_align(maps, rois, levels.copied(), &self.params, output, options)
    }

    fn backward(
        &self,
        grad_output: Tensor,
        inputs: &[Tensor],
        mut grads: Vec<Option<TensorMut>>,
        options: &Options,
    ) -> Result<()> {
        let (maps, &rois, levels) = self.split(inputs);
        let grad_rois = grads.pop().unwrap();
        let maps = Some(maps);
        let levels = levels.copied();
        let params = &self.params;
        multi_scale_roi_align_backward(
            grad_output,
            maps,
            rois,
            levels,
            params,
            &mut grads,
            grad_rois,
            options,
        )
    }
}

fn cases() -> Vec<Case> {
    let pooled = MultiScaleRoiAlignParams::new;
    vec![
        Case::scattered([2, 1, 23, 37], 24, pooled([5, 9], SCALES).sampling_ratio(2)),
        Case::scattered([1, 3, 18, 20], 16, pooled([3, 3], &SCALES[1..]).aligned(true)),
        Case::scattered([3, 15, 7, 9], 12, pooled([2, 3], &SCALES[..2]).sampling_ratio(3)),
        Case::scattered([1, 32, 8, 8], 8, pooled([2, 2], &[0.3])),
        Case::scattered([2, 17, 9, 11], 9, pooled([4, 4], SCALES)).with_levels(I64, 4),
        // No box picks the last map.
        Case::scattered([1, 65, 6, 5], 8, pooled([2, 1], &SCALES[..3])).with_levels(U8, 2),
        Case::scattered([2, 8, 4, 5], 8, pooled([1, 2], &[0.3, 0.7])).with_levels(F32, 2),
        // Out of order, and with no map of level 1.
        Case::scattered([1, 4, 5, 5], 16, pooled([2, 2], &[0.25, 1.0, 0.125]).aligned(true)),
        Case::scattered([2, 5, 6, 6], 0, pooled([2, 2], SCALES)),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let first = rng.int(0..3);
    let scales = &SCALES[first..rng.int(first + 1..5)];
    let params = MultiScaleRoiAlignParams::new([rng.int(1..6), rng.int(1..6)], scales)
        .sampling_ratio(rng.int(0..3))
        .aligned(rng.flip());
    let shape = [rng.int(1..4), rng.pick(&[1, 3, 8, 17, 65]), rng.int(1..20), rng.int(1..20)];
    let case = Case::scattered(shape, rng.int(0..20), params);
    if rng.flip() { case.with_levels(I64, rng.int(0..scales.len()) + 1) } else { case }
}

operator_tests!(cases, random_case);

/// For boxes of these widths and heights, the number of the map that each reads, from 1; or 0.
fn maps_read(scales: &[f64], sizes: &[[f32; 2]]) -> Vec<f32> {
    let numbers: Vec<_> = (1..=scales.len()).map(|number| [number as f32]).collect();
    let flat = |number| Tensor::strided(number, 0, &[1, 1, 999, 999], &[0; 4]).unwrap();
    let maps: Vec<_> = numbers.iter().map(|number| flat(&number[..])).collect();
    let rois: Vec<_> =
        sizes.iter().flat_map(|&[width, height]| [0.0, 0.0, width, height]).collect();
    let mut read = vec![f32::NAN; sizes.len()];
    multi_scale_roi_align(
        &maps,
        Tensor::new(&rois, &[sizes.len(), 4]).unwrap(),
        None,
        &MultiScaleRoiAlignParams::new([1, 1], scales).sampling_ratio(1),
        TensorMut::new(&mut read, &[sizes.len(), 1, 1, 1]).unwrap(),
        &Options::default(),
    )
    .unwrap();
    read.into_iter().map(f32::round).collect()
}

#[test]
fn a_box_takes_the_level_of_the_fpn_paper() {
    let scales = [0.25, 0.125, 0.0625, 0.03125];
    let squares = [0.0, 111.9, 112.0, 223.9, 223.99995, 224.0, 447.9, 448.0, 3000.0];
    let read = maps_read(&scales, &squares.map(|side| [side; 2]));
    assert_eq!(read, [1.0, 1.0, 2.0, 2.0, 3.0, 3.0, 3.0, 4.0, 4.0]);
    assert_eq!(maps_read(&scales, &[[56.0, 896.0], [-9.0, 9.0]]), [3.0, 0.0]);
    assert_eq!(maps_read(&[0.25], &[[3000.0; 2], [-9.0, 9.0]]), [1.0, 1.0]);
}

#[test]
fn a_box_takes_the_nearest_map_whatever_their_order_and_gaps() {
    let of_levels_1_to_6 = [28.0, 56.0, 112.0, 224.0, 448.0, 896.0].map(|side| [side; 2]);
    let cases: [(&[f64], _); 5] = [
        (&[0.25, 0.125, 0.03125], [1, 1, 2, 3, 3, 3]),
        (&[0.03125, 0.0625, 0.125, 0.25], [4, 4, 3, 2, 1, 1]),
        (&[0.0625, 0.5, 0.015625], [2, 2, 1, 1, 3, 3]),
        (&[0.2, 0.25, 0.25, 0.03125], [2, 2, 2, 4, 4, 4]),
        (&[0.3, 0.15, 0.075], [1, 2, 3, 3, 3, 3]),
    ];
    for (scales, maps) in cases {
        assert_eq!(maps_read(scales, &of_levels_1_to_6), maps.map(|map: u8| f32::from(map)));
    }
}

/// Both directions must refuse the forward call's input number `input` once it is changed.
#[track_caller]
fn assert_change_refused(
    input: usize,
    change: impl Fn(&mut Array),
    kind: ErrorKind,
    words: &[&str],
) {
    let params = MultiScaleRoiAlignParams::new([2, 2], &SCALES[..3]);
    let case = Case::scattered([2, 3, 8, 8], 6, params);
    for case in [case.clone().with_levels(F32, 3), case] {
        if input < case.inputs(F32).len() {
            assert_inputs_refused(&case, |inputs| change(&mut inputs[input]), kind, words);
        }
    }
}

#[test]
fn an_error_names_the_map() {
    for shape in [&[1, 3, 2, 2][..], &[2, 4, 2, 2], &[2, 3, 2]] {
        let reshape = |map: &mut Array| *map = Array::full(F32, shape, 0.0);
        assert_change_refused(2, reshape, InvalidArgument, &["data[2]", "shape"]);
    }
    assert_change_refused(1, |map| *map = map.cast(F64), InvalidType, &["data[1]", "float64"]);
}

#[test]
fn bad_rows_and_levels_are_refused() {
    assert_change_refused(3, |rois| rois.values[5] = 2.0, InvalidArgument, &["row 1", "image 2"]);
    for value in [f64::NAN, f64::INFINITY, -1e18] {
        assert_change_refused(3, |rois| rois.values[8] = value, InvalidArgument, &["row 1", "x2"]);
    }
    for value in [3.0, -1.0, 0.5, f64::NAN] {
        let words = ["levels", "row 4"];
        assert_change_refused(4, |levels| levels.values[4] = value, InvalidArgument, &words);
    }
    let shorten = |levels: &mut Array| *levels = Array::full(I64, &[5], 0.0);
    assert_change_refused(4, shorten, InvalidArgument, &["levels", "[5]", "[6]"]);
}

mod gpu {
    use super::*;
    use crate::harness::gpu::Gpu;
    use crate::harness::gpu_checks;

    /// More maps than one launch takes.
    const ELEVEN: &[f64] = &{
        let mut scales = [1.0; 11];
        let mut map = 0;
        while map < scales.len() {
            scales[map] /= (1 << map) as f64;
            map += 1;
        }
        scales
    };

    fn pooled(scales: &'static [f64]) -> MultiScaleRoiAlignParams<'static> {
        MultiScaleRoiAlignParams::new([2, 3], scales).sampling_ratio(2)
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn quick_bits_are_the_same_in_every_layout_and_in_a_graph() {
        let case = Case::scattered([1, 12, 5, 9], 5, pooled(&SCALES[..2]));
        gpu_checks::bits_are_the_same_in_every_layout_and_in_a_graph(&case);
    }

    /// Half of the boxes crowd on the first map, and half on the same pixels of the second.
    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn each_map_has_its_own_crowded_tiles() {
        let params = MultiScaleRoiAlignParams::new([12, 12], &[1.0, 0.5]).sampling_ratio(1);
        let rows = [[0.0, 2.0, 3.0, 5.0, 6.0]; 80];
        let case =
            Case { rois: Array::rows(F32, &rows), ..Case::scattered([1, 20, 70, 80], 0, params) };
        gpu_checks::check_dense(&case.with_levels(F32, 2));
    }

    /// The oracle rounds no level to f32, so the CPU decides here.
    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn boxes_on_the_borders_of_many_levels_go_where_they_do_on_the_cpu() {
        for (dtype, last_place) in [(F32, f32::EPSILON.into()), (F64, f64::EPSILON)] {
            let mut rows = vec![[0.0, 0.0, 0.0, -3.0, 3.0], [-1.0; 5], [0.0; 5]];
            for level in -1..13 {
                let border = 5.0 * 2f64.powf(f64::from(level - 1) - 1e-6);
                let sides = (-12..12).map(|step| border * (1.0 + f64::from(step) * last_place));
                rows.extend(sides.map(|side| [0.0, 0.0, 0.0, side, side]));
            }
            let shuffled = &[0.25, 1.0, 1e-3, 0.25, 0.2, 0.01, 0.002, 0.004, 0.5, 0.03];
            for scales in [ELEVEN, shuffled] {
                let case = Case::scattered([1, 4, 6, 7], 0, pooled(scales));
                let case = Case { rois: Array::rows(dtype, &rows), ..case };
                for mut call in Call::both(&case, F32) {
                    call.expected = call.run(&Cpu::default(), Plan::NCHW);
                    call.check(&Gpu::Bare, Plan::NCHW);
                }
            }
        }
    }

    #[test]
    #[ignore = "needs a GPU, or the stand-in: make test-cuda"]
    fn a_bad_row_or_level_gives_nan_and_no_gradient() {
        for scales in [SCALES, ELEVEN] {
            let case = Case::scattered([2, 4, 8, 8], 12, pooled(scales));
            let maps = scales.len();
            let mut faults = vec![(maps, 0, 2.0), (maps, 3, f64::NAN), (maps, 1, -1e18)];
            gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case, &faults);
            faults.extend([maps as f64, -1.0, 0.5, f64::NAN].map(|level| (maps + 1, 0, level)));
            gpu_checks::a_bad_row_gives_nan_and_no_gradient(&case.with_levels(F32, maps), &faults);
        }
    }
}
