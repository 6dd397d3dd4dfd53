//! Compiles MXNet's attribute parser with sanitizers and coverage, by GCC or Clang.

fn main() {
    for path in ["targets/attributes.cc", "../bindings/mxnet", "../tests/c"] {
        println!("cargo::rerun-if-changed={path}");
    }
    if std::env::var_os("CARGO_CFG_FUZZING").is_none() {
        return;
    }
    let mut plain = cc::Build::new();
    // Here GCC warns falsely of every empty `optional`. CMake builds the same files with -Werror.
    plain.cpp(true).std("c++17").opt_level(1).flag("-Wno-maybe-uninitialized");
    plain.includes(["../bindings/mxnet", "../tests/c"]);
    plain.clone().file("targets/attributes.cc").compile("oracle");
    plain
        .file("../bindings/mxnet/attributes.cc")
        .define("_GLIBCXX_ASSERTIONS", None)
        .flags(["-fsanitize=address,undefined", "-fsanitize-undefined-trap-on-error"])
        .flag("-fsanitize-coverage=trace-pc,trace-cmp")
        .compile("attributes");
    println!("cargo::rustc-link-arg-bin=attributes=-Wl,--wrap=__sanitizer_cov_trace_pc");
}
