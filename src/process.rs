//! Settings and facts that hold for the whole process.

use crate::cpu;
use crate::error::Result;
use crate::gpu;
use crate::options::Isa;
use crate::tensor::Device;

/// Sets the number of threads for calls whose options set no limit. 0 restores the default:
/// `ROIKIT_NUM_THREADS`, else `OMP_NUM_THREADS`, else the cores this process may use.
pub fn set_num_threads(num_threads: usize) {
    cpu::set_num_threads(num_threads);
}

/// The number of threads for calls whose options set no limit.
pub fn get_num_threads() -> usize {
    cpu::thread_limit(0)
}

/// Asks the system for huge pages behind CPU memory that was just allocated for a large result.
/// Faulting in small pages can take as long as the operator. Contents never change, and outside
/// Linux nothing happens.
pub fn advise_huge_pages(data: *const u8, bytes: usize) {
    cpu::advise_huge_pages(data.cast_mut(), bytes);
}

/// The instruction set in use: `ROIKIT_ISA`, else the best this CPU has.
///
/// # Errors
/// If `ROIKIT_ISA` names an unknown instruction set, or one that this CPU lacks.
pub fn isa() -> Result<Isa> {
    cpu::default_isa()
}

/// A human-readable line that says whether GPU calls can work, and if not, why.
pub fn gpu_state() -> String {
    gpu::state()
}

/// The GPU that holds an address.
#[cfg_attr(not(feature = "capi"), expect(dead_code, reason = "only C passes bare pointers"))]
pub(crate) fn device_of(address: *const u8) -> Result<Device> {
    gpu::device_of(address)
}

impl Isa {
    /// Whether this CPU can run the instruction set.
    pub fn is_available(self) -> bool {
        cpu::has_isa(self)
    }
}
