//! The manual's claims name the tests that show them.

use std::{fs, path::Path};

fn sources(folder: &Path) -> String {
    let read = |entry: std::io::Result<fs::DirEntry>| match entry.unwrap().path() {
        path if path.is_dir() => sources(&path),
        path => fs::read_to_string(path).unwrap(),
    };
    fs::read_dir(folder).unwrap().map(read).collect()
}

#[test]
fn every_test_that_the_manual_names_exists() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let code = ["src", "tests", "integration-tests/tests"].map(|part| sources(&root.join(part)));
    for page in ["docs/reliability.md", "docs/field-cases.md"] {
        let text = fs::read_to_string(root.join(page)).unwrap();
        let last_cells = text.lines().filter_map(|row| row.strip_suffix(" |")?.rsplit('|').next());
        let quoted = last_cells.flat_map(|cell| cell.split('`').skip(1).step_by(2));
        let names: Vec<_> = quoted.collect();
        assert!(names.len() > 10, "{page} has no table of tests");
        for name in names {
            let definition = format!("fn {name}(");
            assert!(code.iter().any(|code| code.contains(&definition)), "{page} names {name}");
        }
    }
}
