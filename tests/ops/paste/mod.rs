//! Pasting masks.

mod oracle;
mod values;

use roikit::PasteRule::{self, Detectron2, Mmdetection, Torchvision};
use roikit::{DType, Options, PasteMasksParams, Result, Tensor, TensorMut, paste_masks};

use crate::harness::{Array, FLOATS, Operator, Rng, operator_tests};

pub const RULES: [PasteRule; 3] = [Torchvision, Detectron2, Mmdetection];

#[derive(Clone, Debug)]
pub struct Case {
    pub params: PasteMasksParams,
    pub mask_size: [usize; 2],
    pub boxes: Vec<[f64; 4]>,
    pub box_dtype: DType,
}

impl Case {
    /// Boxes from under a pixel to over the image in size, many of which cross or leave it. Some are
    /// on whole pixels, empty or inverted.
    pub fn scattered(count: usize, mask_size: [usize; 2], params: PasteMasksParams) -> Self {
        let rng = &mut Rng((count + params.image_size[1]) as u64);
        let mut ends = |side: usize| {
            let side = side as f64 + 2.0;
            let start = rng.real(-0.4..1.0) * side;
            let length = match rng.int(0..12) {
                0 => 0.0,
                1 => -rng.real(0.0..0.5) * side,
                2 => rng.real(0.0..2.0),
                _ => rng.real(0.1..1.3) * side,
            };
            let grain = rng.pick(&[1.0, 2.0, 1024.0, 1048576.0]);
            [start, start + length].map(|end| (end * grain).round() / grain)
        };
        let each = |_| {
            let [[y1, y2], [x1, x2]] = params.image_size.map(&mut ends);
            [x1, y1, x2, y2]
        };
        Self { params, mask_size, boxes: (0..count).map(each).collect(), box_dtype: DType::F32 }
    }
}

impl Operator for Case {
    fn inputs(&self, dtype: DType) -> Vec<Array> {
        let [height, width] = self.mask_size;
        let masks = Array::random(dtype, &[self.boxes.len(), height, width], 7);
        vec![masks, Array::rows(self.box_dtype, &self.boxes)]
    }

    fn has_strategies(&self) -> bool {
        false
    }

    fn has_backward(&self) -> bool {
        false
    }

    fn oracle(&self, inputs: &[Array]) -> Array {
        oracle::paste(&self.params, inputs)
    }

    fn forward(&self, inputs: &[Tensor], output: TensorMut, options: &Options) -> Result<()> {
        paste_masks(inputs[0], inputs[1], &self.params, output, options)
    }
}

fn cases() -> Vec<Case> {
    let params = |size, rule| PasteMasksParams::new(size).rule(rule);
    let wide = Case::scattered(7, [5, 5], params([9, 70], Torchvision).padding(0));
    vec![
        Case::scattered(12, [6, 6], params([21, 37], Torchvision)),
        Case::scattered(12, [6, 6], params([21, 37], Detectron2)),
        Case::scattered(12, [3, 4], params([13, 48], Mmdetection)),
        Case::scattered(12, [2, 2], params([30, 33], Detectron2).skip_empty(true)),
        Case::scattered(24, [3, 2], params([11, 15], Mmdetection).skip_empty(true)),
        Case::scattered(9, [28, 28], params([7, 5], Detectron2)),
        Case::scattered(9, [4, 7], params([17, 1], Torchvision).padding(3)),
        Case::scattered(9, [1, 1], params([1, 19], Mmdetection)),
        Case::scattered(0, [3, 3], params([4, 4], Torchvision)),
        Case::scattered(2, [3, 3], params([4, 0], Detectron2)),
        Case { box_dtype: DType::F64, ..wide },
        // Its runs of zeros are long enough for non-temporal stores, even as bytes.
        Case::scattered(3, [2, 3], params([5, 701], Torchvision)),
    ]
}

fn random_case(rng: &mut Rng) -> Case {
    let params = PasteMasksParams::new([rng.int(1..30), rng.int(1..80)])
        .rule(rng.pick(&RULES))
        .padding(rng.int(0..3))
        .skip_empty(rng.flip());
    let case = Case::scattered(rng.int(1..7), [rng.int(1..12), rng.int(1..12)], params);
    Case { box_dtype: rng.pick(&FLOATS), ..case }
}

operator_tests!(forward only: cases, random_case);
