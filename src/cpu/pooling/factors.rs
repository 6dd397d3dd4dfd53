//! The factors of the cost model: cycles for one of each thing that a strategy does. A *line* is a
//! cache line's worth of channels.
//!
//! They are a least-squares fit to the times of forced strategies on random shapes, on one Zen 5 core
//! under AVX-512 and AVX2, corrected where the benchmark's `sweep` suite found a poor choice on
//! Skylake. `make fit-costs` fits them anew, except those that choose the direct strategy. Backward, the
//! choice of a strategy decides the order of the sums, so changing a factor can change the last bits of
//! a gradient.

use std::cell::RefCell;

macro_rules! factors {
    ($($name:ident = $cycles:literal, $doc:literal;)*) => {
        /// One thing that the cost model counts.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum CostFactor {
            $(#[doc = $doc] $name,)*
        }

        impl CostFactor {
            /// Every factor.
            pub const ALL: &[Self] = &[$(Self::$name),*];

            /// What one of them costs.
            pub const fn cycles(self) -> f64 {
                match self { $(Self::$name => $cycles,)* }
            }
        }
    };
}

factors! {
    // For both directions.
    Point = 40.0, "Making a sample point, for each slab.";
    TapPerBlock = 1.2, "A pair of taps, for each block of registers.";
    TapPerVector = 0.88, "A pair of taps, for each vector of channels.";
    RaggedChannel = 2.5, "Moving a channel that is left over from whole vectors.";
    ShortRow = 5.0, "Transposing a channel's row that is shorter than a vector.";
    StridedElement = 3.0, "Moving an element that is adjacent to no other.";
    SortedRow = 200.0, "Sorting a row of bins, which one thread does while the others wait.";
    RowsFetch = 0.3, "A line that a row of bins fetches from L2.";
    LinesColumn = 1.9, "A vector that is transposed or given x taps.";
    LinesArea = 0.04, "A pixel of a footprint.";

    // Choosing the direct strategy.
    SortedPatch = 1100.0, "Storing, sorting and surveying a patch, mostly on one thread.";
    SurveyedRow = 4.0, "Surveying a row of a patch's footprint.";
    DirectPatch = 60.0, "Starting on a patch.";
    DirectPoint = 8.0, "Making a sample point, among a vector of them.";
    DirectBin = 12.0, "Starting on a bin, for each block of channels.";
    DirectTap = 1.5, "A pair of taps, for each block of channels.";
    DirectLoad = 0.6, "A pair of taps, for each vector or single channel.";

    // Choosing it forward, where channels are adjacent and fill a vector. These are fitted to the times
    // of both ways on a thousand random shapes, on two EPYC cores under AVX2.
    VectorDirectPatch = 380.0, "Checking and describing a patch.";
    VectorDirectTap = 5.5, "A pair of taps, for each block of channels.";
    VectorDirectFar = 2.2, "A line that a patch fetches from beyond the last-level cache.";
    VectorSortedRow = 200.0, "Sorting and starting on a row of bins.";
    VectorSortedTap = 1.9, "A pair of taps, for each vector of channels.";
    VectorSortedFetch = 4.7, "The first read of a line of the map.";

    // Forward.
    StoreAdjacentBin = 1.3, "Storing a line of a bin whose channels are adjacent.";
    StorePlanarBin = 7.5, "Storing a line of a bin, with a transpose.";
    RaggedPixel = 10.0, "Packing a pixel whose adjacent channels are not whole vectors.";
    PackedVisit = 500.0, "Starting on a patch, for each slab.";
    PackedFetch = 0.6, "A line that a patch fetches from L2.";
    PackedAdjacent = 9.5, "Packing a line of adjacent channels.";
    PackedPlanar = 10.0, "Packing a line, with a transpose.";
    PackedFar = 5.8, "Packing a line that comes from beyond the last-level cache.";
    RowsVisit = 230.0, "Starting on a patch, for each slab.";
    RowsAdjacent = 7.6, "Packing a line of adjacent channels.";
    RowsPlanar = 10.0, "Packing a line, with a transpose.";
    RowsFar = 2.2, "Packing a line that comes from beyond the last-level cache.";
    FootprintsVisit = 1000.0, "Starting on a patch, for each slab.";
    FootprintsFetch = 1.5, "A line that a patch fetches from L2.";
    FootprintsFirstTouch = 2.9, "The first read of a line of the map.";
    FootprintsAdjacent = 2.4, "Packing a line of adjacent channels.";
    FootprintsPlanar = 4.1, "Packing a line, with a transpose.";
    FootprintsFar = 4.2, "Packing a line that comes from beyond the last-level cache.";
    InPlaceVisit = 600.0, "Starting on a patch, for each slab.";
    InPlaceFetch = 1.1, "A line that a patch fetches from L2.";
    InPlaceEviction = 0.8, "The same again, as pixels of 1,024 channels leave few in L2.";
    InPlaceFirstTouch = 2.4, "The first read of a line of the map.";
    InPlaceSplitLoad = 0.4, "A line's worth of loads that straddle cache lines.";
    LinesVisit = 750.0, "Starting on a patch, for each slab.";
    LinesTap = 2.2, "A vector that a y tap reads.";
    LinesBin = 1.1, "Storing an element of the output.";
    LinesFirstTouch = 0.2, "The first read of an element of the map.";
    ScalarVisit = 800.0, "Starting on a patch, for each slab.";
    ScalarTapPerSlab = 1.0, "A pair of taps, for each slab.";
    ScalarTap = 1.0, "A pair of taps, for each channel.";
    ScalarBin = 1.1, "Storing an element of the output.";
    ScalarFirstTouch = 0.1, "The first read of an element of the map.";

    // Backward.
    BackVisit = 700.0, "Starting on a patch, for each slab.";
    BackRowsVisit = 200.0, "Starting on a patch, for each slab.";
    BackStoreAdjacent = 13.0, "Storing a line of a pixel whose channels are adjacent.";
    BackStorePlanar = 17.4, "Storing a line of a pixel, with a transpose.";
    BackStoreFar = 4.6, "The same again, for a gradient that is larger than the last-level cache.";
    BackStoreElement = 1.7, "Storing an element in a run of them.";
    BackStoreStrided = 70.0, "Storing an element by itself.";
    BackPackedAdjacentBin = 6.9, "Packing a line of a bin whose channels are adjacent.";
    BackPackedPlanarBin = 6.8, "Packing a line of a bin, with a transpose.";
    BackPackedFetch = 1.0, "A line that a patch fetches from L2.";
    BackPackedEviction = 14.0, "A line of a ring buffer that leaves the caches before it is stored.";
    BackRowsBin = 2.5, "Reading a line of a bin.";
    BackLinesTap = 2.9, "A vector that a y tap adds to.";
    BackLinesBin = 1.9, "Reading an element of the output's gradient.";
    BackScalarTapPerSlab = 1.4, "A pair of taps, for each slab.";
    BackScalarTap = 0.4, "A pair of taps, for each channel.";
}

/// A number for each of [`CostFactor::ALL`].
type Quantities = [f64; CostFactor::ALL.len()];

thread_local! {
    static QUANTITIES: RefCell<Quantities> = const { RefCell::new([0.0; _]) };
}

/// What the cost model has counted on this thread since this was last asked, in calls that were told
/// to itemize their costs. There is a number for each of [`CostFactor::ALL`].
pub fn last_cost_quantities() -> Vec<f64> {
    QUANTITIES.replace([0.0; _]).into()
}

/// The estimate for one strategy on one sheet, as it is added up.
pub(super) struct Bill {
    pub cycles: f64,
    itemize: bool,
}

impl Bill {
    pub fn new(itemize: bool) -> Self {
        Self { cycles: 0.0, itemize }
    }

    #[inline]
    pub fn add(&mut self, factor: CostFactor, quantity: f64) {
        self.cycles += factor.cycles() * quantity;
        if self.itemize {
            QUANTITIES.with_borrow_mut(|quantities| quantities[factor as usize] += quantity);
        }
    }
}
