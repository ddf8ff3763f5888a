//! A result as a page shows it: a table and a chart. The dashboard and `COPY TO 'x.html'` share this.

mod chart;
mod sheet;

use std::sync::LazyLock;

pub use sheet::Sheet;

use crate::Result;

pub const STYLE: &str = include_str!("page.css");

/// Draws one result.
pub const RESULT_SCRIPT: &str = include_str!("result.js");

/// The chart library. The crate gives it in a script element, followed by another for formulas.
pub static CHART_SCRIPT: LazyLock<String> = LazyLock::new(|| {
    let elements = plotly::Plot::offline_js_sources();
    let first = elements.split_once('>').and_then(|(_, rest)| rest.split_once("</script>"));
    first.unwrap_or_default().0.to_owned()
});

/// A page that holds all of `sheet`, and needs nothing else.
pub fn standalone(title: &str, sheet: &Sheet) -> Result<String> {
    let data = serde_json::json!({ "title": title, "view": sheet.view("", usize::MAX)? });
    // With no `<` in it, nothing in the data can end its element.
    let data = data.to_string().replace('<', "\\u003c");
    Ok(format!(
        include_str!("standalone.html"),
        style = STYLE,
        charts = *CHART_SCRIPT,
        script = RESULT_SCRIPT,
        data = data
    ))
}
