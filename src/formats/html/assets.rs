//! The style and scripts of a page.

use std::sync::LazyLock;

pub const STYLE: &str = include_str!("page.css");

/// Draws one result.
pub const RESULT_SCRIPT: &str = include_str!("result.js");

/// The chart library. The crate gives it in a script element, followed by another for formulas.
pub static CHART_SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let elements = plotly::Plot::offline_js_sources();
    let first = elements.split_once('>').and_then(|(_, rest)| rest.split_once("</script>"));
    let (script, _) = first.unwrap_or_default();
    script.to_owned()
});
