//! The header in the repository is the one that cbindgen makes. `TILEFOLD_UPDATE=1` rewrites it.

use std::path::Path;

#[test]
fn the_header_is_up_to_date() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(folder.join("cbindgen.toml")).unwrap();
    let mut generated = Vec::new();
    let builder = cbindgen::Builder::new().with_config(config).with_src(folder.join("src/lib.rs"));
    builder.generate().unwrap().write(&mut generated);
    let (path, generated) = (folder.join("include/tilefold.h"), String::from_utf8(generated).unwrap());
    if std::env::var_os("TILEFOLD_UPDATE").is_some() {
        std::fs::write(&path, &generated).unwrap();
    }
    let committed = std::fs::read_to_string(path).unwrap();
    assert!(committed.lines().eq(generated.lines()), "run TILEFOLD_UPDATE=1 scripts/test c");
}
