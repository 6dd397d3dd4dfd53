//! What NMS and the overlap of rotated boxes tell their engines, on any device.

/// The places of the inputs of NMS.
pub(crate) mod input {
    pub const BOXES: usize = 0;
    pub const SCORES: usize = 1;
    pub const CLASSES: usize = 2;
}

/// How a rotated box's angle is given.
#[derive(Clone, Copy)]
pub(crate) struct Angles {
    pub radians: bool,
    /// With y pointing down.
    pub clockwise: bool,
}

#[derive(Clone, Copy)]
pub(crate) enum BoxShape {
    /// Rows of (x1, y1, x2, y2). With `offset`, each side is longer by 1.
    Upright { offset: bool },
    /// Rows of (cx, cy, w, h, angle).
    Rotated(Angles),
}

/// The rule of greedy NMS.
#[derive(Clone, Copy)]
pub(crate) struct Suppression {
    pub shape: BoxShape,
    /// A kept box suppresses those whose IoU with it is above this. It is exact in the type that an IoU is
    /// rounded to, and is -1 or from 0 to 1.
    pub cutoff: f64,
    /// Only boxes that score above this take part.
    pub score_threshold: Option<f64>,
}

/// The rule of soft-NMS.
#[derive(Clone, Copy)]
pub(crate) struct Decay {
    pub weight: Weight,
    pub min_score: f64,
    /// As in [`BoxShape::Upright`].
    pub offset: bool,
}

/// What a score is multiplied by, given its box's IoU with a kept one.
#[derive(Clone, Copy)]
pub(crate) enum Weight {
    /// 0 from this IoU on.
    Hard { threshold: f64 },
    /// `1 - iou` from this IoU on.
    Linear { threshold: f64 },
    /// `exp(-iou² / sigma)`.
    Gaussian { sigma: f64 },
}

/// Which overlaps of two sets of rotated boxes are wanted.
#[derive(Clone, Copy)]
pub(crate) struct Overlaps {
    pub angles: Angles,
    /// Each box with the one in the same row, and not with all.
    pub aligned: bool,
    /// Over the first box's area, and not over the union.
    pub over_first: bool,
}
