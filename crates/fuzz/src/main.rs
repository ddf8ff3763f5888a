//! One libFuzzer program for all targets. `run` builds it, and names the target in `WEIR_FUZZ`.

#![no_main]

use std::sync::LazyLock;

static TARGET: LazyLock<String> = LazyLock::new(|| std::env::var("WEIR_FUZZ").unwrap_or_default());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| match TARGET.as_str() {
    "sql" => weir::fuzzing::parse(&String::from_utf8_lossy(bytes)),
    format => weir::fuzzing::decode(format, bytes),
});
