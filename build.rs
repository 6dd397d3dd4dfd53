//! Sets a linker option and, with the feature `cuda`, builds the GPU kernels.

#[cfg(feature = "cuda")]
#[path = "cuda/build.rs"]
mod kernels;

use std::env;
use std::process::ExitCode;

fn main() -> ExitCode {
    println!("cargo::rerun-if-changed=build.rs");
    if env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        // The thread pool's workers outlive dlclose, so their code must too.
        println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    }
    #[cfg(feature = "cuda")]
    if let Err(error) = kernels::build() {
        eprintln!("{error}\nROIKIT_CUDA=0 builds for the CPU alone.");
        return ExitCode::FAILURE;
    }
    ExitCode::SUCCESS
}
