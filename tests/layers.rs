//! The library's modules form layers, and none imports from a layer above it. Cargo holds the same for the crates.

use std::collections::HashMap;
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// The modules of `src/`, lowest first.
const LAYERS: [&str; 21] = [
    "analytics",
    "open_files",
    "results",
    "sql",
    "formats",
    "connectors",
    "catalog",
    "planner",
    "observe",
    "options",
    "ingest",
    "context",
    "checkpoint",
    "batch",
    "stream",
    "cluster",
    "session",
    "server",
    "fuzzing",
    "cli",
    "main",
];

fn source_folder() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// The module behind each name that `lib.rs` exports, since a file may import it as `crate::Name`.
fn exported_names() -> HashMap<String, String> {
    let library = fs::read_to_string(source_folder().join("lib.rs")).unwrap();
    let export = Regex::new(r"use (\w+)::([^;]+);").unwrap();
    let word = Regex::new(r"\w+").unwrap();
    let mut modules = HashMap::new();
    for found in export.captures_iter(&library) {
        for name in word.find_iter(&found[2]) {
            modules.insert(name.as_str().to_owned(), found[1].to_owned());
        }
    }
    modules
}

/// The names that follow `crate::` in `code`, outside of comments.
fn imported_names(code: &str) -> Vec<String> {
    let code = Regex::new(r"(?m)^\s*//.*$").unwrap().replace_all(code, "");
    let path = Regex::new(r"\bcrate::(\w+|\{[^}]*\})").unwrap();
    let mut names = Vec::new();
    for found in path.captures_iter(&code) {
        for item in found[1].trim_matches(['{', '}']).split(',') {
            names.extend(item.trim().split("::").next().map(str::to_owned));
        }
    }
    names
}

fn layer_of(module: &str) -> Option<usize> {
    LAYERS.iter().position(|layer| *layer == module)
}

#[test]
fn no_module_imports_from_a_higher_layer() {
    let exported = exported_names();
    let mut upward = Vec::new();
    let mut import_count = 0;
    for file in glob::glob(&source_folder().join("**/*.rs").to_string_lossy()).unwrap() {
        let file = file.unwrap();
        let relative = file.strip_prefix(source_folder()).unwrap();
        let module = relative.iter().next().unwrap().to_string_lossy().replace(".rs", "");
        if module == "lib" {
            continue;
        }
        let layer = layer_of(&module).unwrap_or_else(|| panic!("add `{module}` to LAYERS"));
        for name in imported_names(&fs::read_to_string(&file).unwrap()) {
            // A name that is no layer is from one of the crates below the library.
            let Some(imported) = layer_of(&name).or_else(|| layer_of(exported.get(&name)?)) else { continue };
            import_count += 1;
            if imported > layer {
                upward.push(format!("{} imports `{name}` from {}", relative.display(), LAYERS[imported]));
            }
        }
    }
    assert!(import_count > LAYERS.len(), "only {import_count} imports were recognised");
    assert!(upward.is_empty(), "{}", upward.join("\n"));
}
