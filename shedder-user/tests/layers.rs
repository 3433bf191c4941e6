//! Imports run one way.

use std::{fs, path::Path};

/// A module may name only those in later layers.
const LAYERS: [&[&str]; 8] = [
    &["cli"],
    &["daemon"],
    &["ctl", "datapath", "metrics", "signals"],
    &["capture", "explain", "sockets", "status"],
    &["control", "rules"],
    &["config"],
    &["logging", "privileges"],
    &["clock", "text"],
];

fn layer(module: &str) -> usize {
    let found = LAYERS.iter().position(|layer| layer.contains(&module));
    found.unwrap_or_else(|| panic!("give the module {module:?} a layer"))
}

/// The code in a file or below a directory, without comments and tests.
fn code(path: &Path) -> String {
    if path.is_dir() {
        return fs::read_dir(path).unwrap().map(|entry| code(&entry.unwrap().path())).collect();
    }
    let text = fs::read_to_string(path).unwrap();
    let lines =
        text.lines().take_while(|line| *line != "mod tests {" && !path.ends_with("tests.rs"));
    lines.filter(|line| !line.trim_start().starts_with("//")).collect()
}

/// The first segment of every path that follows `crate::`.
fn imports(code: &str) -> Vec<&str> {
    let mut starts = Vec::new();
    for rest in code.split("crate::").skip(1) {
        let Some(group) = rest.strip_prefix('{') else {
            starts.push(rest);
            continue;
        };
        let mut depth = 0;
        let is_boundary = |c: char| {
            depth += i32::from(c == '{') - i32::from(c == '}');
            c == ',' && depth == 0
        };
        starts.extend(group.split(';').next().unwrap().split(is_boundary));
    }
    let names = starts
        .into_iter()
        .filter_map(|start| start.trim().split(|c: char| !c.is_alphabetic()).next());
    names.filter(|name| !name.is_empty()).collect()
}

#[test]
fn imports_run_one_way_and_only_the_datapath_uses_aya() {
    assert_eq!(imports("use crate::{a::{b, c}, d,}; crate::e::f(g, h)"), ["a", "d", "e"]);
    for entry in fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("src")).unwrap() {
        let path = entry.unwrap().path();
        let (module, code) = (path.file_stem().unwrap().to_str().unwrap(), code(&path));
        if ["lib", "main"].contains(&module) {
            continue;
        }
        for import in imports(&code) {
            assert!(import == module || layer(import) > layer(module), "{module} imports {import}");
        }
        assert_eq!(code.contains("aya::"), module == "datapath", "{module}");
    }
}
