//! The part of the build script that compiles each module of the table in src/gpu/abi.rs into a
//! fatbin, and lists those in fatbins.rs for the library to embed. Without nvcc the list is empty.
//!
//! `OUT_DIR` also gets the files that the tests need to build the same kernels for the host and to
//! check the real ones: abi.h, modules/*.{cu,ptx}, ptxas's report and nvcc's path.

#[allow(dead_code, reason = "the library uses the rest")]
#[path = "../src/gpu/abi.rs"]
mod abi;

use std::error::Error;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// Machine code runs on later cards of the same major version, so these cover 7.5 to 12.x, and
/// the PTX covers the rest. Those that nvcc does not know are left out.
const ARCHS: [u32; 6] = [75, 80, 86, 90, 100, 120];
/// On aarch64 there are also Jetson Orin and Thor, which run no other card's machine code.
const JETSON_ARCHS: [u32; 2] = [87, 110];
/// A debug build assembles for this architecture alone. Other cards JIT-compile the PTX.
const DEBUG_ARCH: u32 = 90;

pub fn build() -> Result<()> {
    let out = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    let wanted = setting("ROIKIT_CUDA");
    let required = match wanted.as_deref().map(|value| value.to_str()) {
        None => false,
        Some(Some("1")) => true,
        Some(Some("0")) => return cpu_only(&out, "ROIKIT_CUDA=0 was set"),
        Some(_) => return Err("ROIKIT_CUDA: expected 0 or 1".into()),
    };
    match find_nvcc() {
        Some(nvcc) => compile(&nvcc, &out),
        None if required => Err("ROIKIT_CUDA=1, but no nvcc was found: set ROIKIT_NVCC".into()),
        None => cpu_only(&out, "no nvcc was found"),
    }
}

/// Reads an environment variable, and has Cargo rebuild when it changes. Empty counts as unset.
fn setting(name: &str) -> Option<OsString> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var_os(name).filter(|value| !value.is_empty())
}

fn cpu_only(out: &Path, reason: &str) -> Result<()> {
    println!("cargo::warning=building for the CPU alone: {reason}");
    println!("cargo::rustc-env=ROIKIT_KERNELS={reason}");
    println!("cargo::rustc-env=ROIKIT_CUDA_MAJOR=0");
    Ok(fs::write(out.join("fatbins.rs"), "[]")?)
}

/// Cargo is not told to watch `PATH`, or activating any Python environment would rebuild the
/// library.
fn find_nvcc() -> Option<PathBuf> {
    let homes = ["CUDA_HOME", "CUDA_PATH"].map(setting);
    // make and pip offer the nvcc of NVIDIA's wheels in this way, so that a toolkit wins.
    let fallback = setting("ROIKIT_FALLBACK_NVCC").map(PathBuf::from);
    setting("ROIKIT_NVCC").map(PathBuf::from).or_else(|| {
        let path = env::var_os("PATH").unwrap_or_default();
        (homes.iter().flatten().map(|home| Path::new(home).join("bin")))
            .chain(env::split_paths(&path))
            .chain(["/usr/local/cuda/bin".into()])
            .map(|folder| folder.join(format!("nvcc{}", env::consts::EXE_SUFFIX)))
            .chain(fallback)
            .find(|nvcc| nvcc.is_file())
    })
}

/// Runs a command, and returns its standard output followed by its standard error.
fn run(command: &mut Command) -> Result<String> {
    let output = command.output().map_err(|error| format!("{command:?}: {error}"))?;
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    if output.status.success() { Ok(text) } else { Err(format!("{command:?}:\n{text}").into()) }
}

/// Compute capabilities to compile for, such as 90 for sm_90.
struct Architectures {
    machine_code: Vec<u32>,
    /// No newer than any of the others, as their machine code is assembled from the PTX.
    ptx: u32,
}

fn architectures(nvcc: &Path) -> Result<Architectures> {
    let number = |word: &str| word.trim_start_matches("sm_").replace('.', "").parse::<u32>().ok();
    let listing = run(Command::new(nvcc).arg("--list-gpu-code"))?;
    let known: Vec<u32> = listing.split_whitespace().filter_map(number).collect();
    if let Some(given) = setting("ROIKIT_CUDA_ARCHS") {
        let given = given.to_string_lossy();
        let words = given.split([' ', ',', ';']).filter(|word| !word.is_empty());
        let archs: Option<Vec<u32>> =
            words.map(|word| number(word).filter(|arch| known.contains(arch))).collect();
        let oldest = archs.iter().flatten().copied().min();
        let wrong = || format!("ROIKIT_CUDA_ARCHS: is {given:?}, expected some of {known:?}");
        let (machine_code, ptx) = archs.zip(oldest).ok_or_else(wrong)?;
        return Ok(Architectures { machine_code, ptx });
    }
    let debug = env::var("PROFILE").is_ok_and(|profile| profile == "debug");
    let wanted = |arch: &u32| known.contains(arch) && (!debug || *arch == DEBUG_ARCH);
    let mut archs = ARCHS.to_vec();
    if env::var("CARGO_CFG_TARGET_ARCH").is_ok_and(|arch| arch == "aarch64") {
        archs.extend(JETSON_ARCHS);
        archs.sort_unstable();
    }
    archs.retain(wanted);
    Ok(Architectures { machine_code: archs, ptx: ARCHS[0] })
}

/// A module's translation unit: its sources, and then its entry points.
fn translation_unit(module: &abi::Module) -> String {
    let mut unit: String =
        module.sources.iter().map(|file| format!("#include \"{file}\"\n")).collect();
    for abi::Entry { name, dtypes, args, threads, blocks } in module.kernels {
        for dtype in *dtypes {
            unit += &format!("KERNEL({name}, {dtype}, {args}, {threads}, {blocks})\n");
        }
    }
    unit
}

fn compile(nvcc: &Path, out: &Path) -> Result<()> {
    println!("cargo::rerun-if-changed=cuda");
    let Architectures { machine_code: archs, ptx: oldest } = architectures(nvcc)?;
    fs::write(out.join("abi.h"), abi::declarations())?;
    let folder = out.join("modules");
    if folder.exists() {
        fs::remove_dir_all(&folder)?;
    }
    fs::create_dir(&folder)?;
    // cc's own CUDA mode makes objects that link the CUDA runtime, so it only finds the C++
    // compiler, which nvcc preprocesses with. Its variables are not watched: pip sets `CXX`, and
    // would compile again what Cargo just has.
    let mut host = cc::Build::new();
    host.cpp(true).cargo_warnings(false).emit_rerun_if_env_changed(false);
    let host = host.try_get_compiler()?;
    let arch = format!("-arch=compute_{oldest}");
    let names: Vec<String> = archs.iter().map(|arch| format!("sm_{arch}")).collect();
    let code = format!("-code=compute_{oldest},{}", names.join(","));
    let jobs = format!("--threads={}", env::var("NUM_JOBS")?);

    let mut report = String::new();
    let mut fatbins = String::new();
    for module in abi::MODULES {
        let file = |extension| folder.join(module.name).with_extension(extension);
        let command = |input, output| {
            let mut command = Command::new(nvcc);
            if env::var_os("NVCC_CCBIN").is_none() {
                command.arg("-ccbin").arg(host.path());
            }
            command.arg(format!("--fmad={}", module.fuses)).envs(host.get_envs());
            command.arg(file(input)).arg("-o").arg(file(output));
            command
        };
        fs::write(file("cu"), translation_unit(module))?;
        // The source is compiled once, and only assembled for each architecture.
        let options = ["--ptx", "-std=c++17", &arch, "-Icuda", "-I"];
        let warnings = run(command("cu", "ptx").args(options).arg(out))?;
        warnings.lines().for_each(|line| println!("cargo::warning={line}"));
        let options = ["--fatbin", &arch, &code, &jobs, "-Xptxas=-v", "-Xfatbin=-compress-all"];
        report += &run(command("ptx", "fatbin").args(options))?;
        fatbins += &format!("&Image(*include_bytes!(\"modules/{}.fatbin\")),", module.name);
    }
    fs::write(out.join("fatbins.rs"), format!("[{fatbins}]"))?;
    fs::write(out.join("ptxas.txt"), report)?;
    fs::write(out.join("nvcc.txt"), nvcc.as_os_str().as_encoded_bytes())?;

    let version = run(Command::new(nvcc).arg("--version"))?;
    let release = version.split("release ").nth(1).and_then(|rest| rest.split(',').next());
    let release = release.ok_or("nvcc --version names no release")?;
    println!("cargo::rustc-env=ROIKIT_CUDA_MAJOR={}", release.split('.').next().unwrap_or("0"));
    println!(
        "cargo::rustc-env=ROIKIT_KERNELS=CUDA {release} kernels for {} and PTX",
        names.join(" ")
    );
    Ok(())
}
