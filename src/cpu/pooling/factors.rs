//! The factors of the cost model: cycles, at 3 GHz, for one of each thing that a strategy does. A *line* is a
//! cache line's worth of channels, and a *block* the vectors of channels that are in registers together.
//!
//! `make fit-costs` writes the numbers. The choice of a strategy decides the order of a gradient's sums, so
//! a new fit can change its last bits.

use std::cell::Cell;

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
    // Any strategy.
    Call = 6290.0, "Checking and planning a call.";
    Wake = 109000.0, "Waking other threads.";
    ListSample = 26.9, "A sample in a list of taps, for the value and for each slope.";
    FarBin = 5.64, "A line of bins beyond the last-level cache.";
    Zero = 2.1, "A line of a map's gradient.";
    RunPoint = 15.4, "Making a point, among a vector of them.";
    WalkedPoint = 85.4, "Making a point by itself.";
    CornerTap = 1.98, "Reading a point's corner, for each block.";
    CornerVector = 1.12, "The same, for each vector.";
    AddedCornerTap = 8.99, "Adding to a point's corner, for each block.";
    AddedCornerVector = 0.354, "The same, for each vector.";
    SlopeBin = 22.6, "Starting on a bin's slopes, for each block.";
    SlopeTap = 0.256, "A pair of taps with slopes, for each block.";
    SlopeVector = 1.81, "The same, for each vector.";
    StridedElement = 4.14, "Moving an element by itself.";

    // The direct strategy.
    DirectPatch = 209.0, "Starting on a patch that is read.";
    ZonePatch = 130.0, "Starting on a patch that is added to a zone.";
    FarZero = 3.48, "Clearing a line of a zone beyond the last-level cache.";
    DirectRun = 14.1, "Starting on a run of bins.";
    DirectBin = 1.5, "Storing or reading a vector of a bin.";
    SharedBin = 2.37, "A block of a bin, in a box that reaches two zones.";
    DirectTap = 1.08, "A pair of taps, for each block.";
    DirectLoad = 0.835, "Reading it, for each vector.";
    DirectAdd = 1.34, "Adding to it, for each vector.";
    VectorFetch = 1.46, "A line of adjacent channels that a patch fetches from beyond L2.";
    VectorFar = 7.05, "The same again, from beyond the last-level cache.";
    ElementFetch = 0.231, "Any other line that a patch fetches from beyond L2.";
    ElementFar = 28.6, "The same again, from beyond the last-level cache.";

    // The strategies that sort.
    SortedPatch = 388.0, "Storing and sorting a patch.";
    SurveyedRow = 9.08, "Surveying a row of its footprint.";
    OrderedTap = 22.5, "Putting one of its x taps in the order of the pixels.";
    SortedRun = 112.0, "Sorting a run of bins.";
    Task = 532.0, "Starting on a slab of a sheet.";
    Visit = 374.0, "Starting on a slab of a patch.";
    Run = 35.5, "Starting on a run of bins, for each block.";
    GatherVector = 1.0, "Reading a pair of taps, for each vector.";
    ScatterTap = 2.52, "Adding a bin's x tap, for each block.";
    ScatterVector = 1.3, "Adding to a pixel, for each vector.";
    RingFetch = 2.21, "A line that a patch fetches from a ring buffer beyond L2.";
    RowsBin = 0.984, "A line of a bin that passes no tile.";
    PackAdjacent = 5.34, "Packing a line of adjacent channels.";
    PackPlanar = 6.5, "Packing a line, with a transpose.";
    StoreAdjacent = 5.57, "Storing a line of adjacent elements.";
    StorePlanar = 6.94, "Storing a line, with a transpose.";
    ShortRow = 11.6, "Transposing a channel's row that is shorter than a vector.";
    FarRun = 243.0, "A channel's row of sums, among zeros beyond the last-level cache.";
    FarPixel = 3.97, "Packing or storing a line beyond the last-level cache.";
    LinesVisit = 405.0, "Starting on a vector's worth of a patch's rows of bins.";
    LinesRun = 28.3, "Starting on one of those rows.";
    LinesLoad = 0.553, "A vector that a y tap reads.";
    LinesAdd = 6.09, "A vector that a y tap adds to.";
    LinesColumn = 2.88, "A vector that is transposed or given an x tap.";
    LinesBin = 0.122, "Storing or reading an element of a bin.";
}

/// A number for each of [`CostFactor::ALL`].
type Quantities = [f64; CostFactor::ALL.len()];

thread_local! {
    static LAST: Cell<Quantities> = const { Cell::new([0.0; _]) };
}

/// What the cost model counted on the busiest thread of this thread's latest pooling call, for each of
/// [`CostFactor::ALL`].
pub fn last_cost_quantities() -> Vec<f64> {
    LAST.get().into()
}

/// The estimate for one strategy, as it is added up. A factor is either always shared among the threads,
/// or always serial.
pub(super) struct Bill {
    quantities: Quantities,
    /// A bit for each factor that is serial.
    serial: u64,
    serial_cycles: f64,
    shared_cycles: f64,
    threads: f64,
}

impl Default for Bill {
    fn default() -> Self {
        const { assert!(CostFactor::ALL.len() <= u64::BITS as usize) };
        Self {
            quantities: [0.0; _],
            serial: 0,
            serial_cycles: 0.0,
            shared_cycles: 0.0,
            threads: 1.0,
        }
    }
}

impl Bill {
    #[inline]
    pub fn add(&mut self, factor: CostFactor, quantity: f64) {
        self.quantities[factor as usize] += quantity;
        self.shared_cycles += factor.cycles() * quantity;
    }

    #[inline]
    pub fn add_serial(&mut self, factor: CostFactor, quantity: f64) {
        self.quantities[factor as usize] += quantity;
        self.serial |= 1 << factor as usize;
        self.serial_cycles += factor.cycles() * quantity;
    }

    pub fn shared_cycles(&self) -> f64 {
        self.shared_cycles
    }

    pub fn share_among(&mut self, threads: f64) {
        self.threads = threads;
        self.add_serial(CostFactor::Wake, f64::from(threads > 1.0));
    }

    /// The cycles from the start of the call to its end.
    pub fn elapsed(&self) -> f64 {
        self.serial_cycles + self.shared_cycles / self.threads
    }

    /// Keeps the quantities for [`last_cost_quantities`].
    pub fn record(&self) {
        let share =
            |factor: usize| if self.serial >> factor & 1 == 1 { 1.0 } else { 1.0 / self.threads };
        LAST.set(std::array::from_fn(|factor| self.quantities[factor] * share(factor)));
    }
}
