//! The floating-point control register, which each thread has for itself.

/// A thread's rounding direction, and whether it flushes denormals to zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FloatMode(Register);

#[cfg(target_arch = "x86_64")]
type Register = u32;
#[cfg(not(target_arch = "x86_64"))]
type Register = u64;

impl FloatMode {
    pub fn of_this_thread() -> Self {
        #[allow(unused_mut, unused_assignments, reason = "it depends on the architecture")]
        let mut register: Register = 0;
        // SAFETY: the instruction writes the four bytes of `register`, and nothing else.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("stmxcsr [{}]", in(reg) &raw mut register, options(nostack));
        }
        // SAFETY: reading this register has no effect.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("mrs {}, fpcr", out(reg) register, options(nostack));
        }
        Self(register)
    }

    fn apply(self) {
        // SAFETY: the value was read from this register, so no reserved bit is set. Tasks are
        // called through a pointer, so no arithmetic is moved across the change.
        #[cfg(target_arch = "x86_64")]
        unsafe {
            std::arch::asm!("ldmxcsr [{}]", in(reg) &raw const self.0, options(nostack));
        }
        // SAFETY: the value was read from this register, and tasks are called through a pointer.
        #[cfg(target_arch = "aarch64")]
        unsafe {
            std::arch::asm!("msr fpcr, {}", in(reg) self.0, options(nostack));
        }
    }

    /// Runs `body`, which must not unwind, in this mode, and then restores the thread's own.
    #[inline(never)]
    pub fn run(self, body: &dyn Fn()) {
        let own = Self::of_this_thread();
        self.apply();
        body();
        own.apply();
    }
}
