//! The committed C header is what cbindgen makes of `src/ffi`.

use std::path::Path;

#[test]
fn the_header_has_not_drifted() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let mut fresh = Vec::new();
    cbindgen::Builder::new()
        .with_config(cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap())
        .with_src(root.join("src/ffi/mod.rs"))
        .generate()
        .unwrap()
        .write(&mut fresh);
    let path = root.join("include/roikit.h");
    if std::env::var_os("ROIKIT_UPDATE_HEADER").is_some() {
        std::fs::write(&path, &fresh).unwrap();
    }
    assert!(
        std::fs::read(&path).unwrap() == fresh,
        "include/roikit.h is out of date: ROIKIT_UPDATE_HEADER=1 cargo test --test header"
    );
}
