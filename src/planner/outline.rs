//! A pipeline in words, as a tree: what each step is, what it keeps, and what frees that.

use std::fmt::Write;
use std::sync::LazyLock;

use datafusion::arrow::datatypes::DataType;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, ident};
use regex::Regex;

use super::Node;
use crate::formats::cell_text;
use crate::operators::{Loaded, Meter, Operator};
use crate::secret::hide_secrets;
use crate::sql::as_written;

/// A list of expressions is cut after this many characters.
const MAX_LIST_LENGTH: usize = 90;

#[derive(Clone, Debug, Default)]
pub struct ExplainNode {
    what: String,
    /// What it keeps, and when that is freed. `None` for that is never.
    state: Option<(String, Option<String>)>,
    inputs: Vec<ExplainNode>,
    meter: Meter,
    table: Option<Loaded>,
}

/// What a step of a running pipeline has done.
#[derive(Clone, Debug, serde::Serialize)]
pub struct StepFigures {
    what: String,
    rows: usize,
    state_bytes: Option<usize>,
    inputs: Vec<StepFigures>,
}

/// Expressions as a list for people.
pub fn listed<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> String {
    let texts: Vec<_> = exprs.into_iter().map(|expr| with_plain_constants(expr).human_display().to_string()).collect();
    // The names that DataFusion gives to subqueries and to computed columns have its own words in them.
    static INTERNAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\b__(?:correlated|scalar)_sq_\d+\.|\b__common_expr_\d+ AS |\b(?:U?Int\d+|Float\d+|Utf8(?:View)?|Boolean)\(([^()]*)\)")
            .expect("the pattern is valid")
    });
    let text = INTERNAL.replace_all(&texts.join(", "), "$1").into_owned();
    match text.char_indices().nth(MAX_LIST_LENGTH) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// `expr` with each constant as a name that reads as SQL, where DataFusion would show its type and fields.
fn with_plain_constants(expr: &Expr) -> Expr {
    let plain = |part: Expr| {
        let part = as_written(part);
        let Expr::Literal(value, _) = &part else { return Ok(Transformed::yes(part)) };
        let text = value.to_array().ok().and_then(|array| cell_text(&array).ok()?.pop()?);
        Ok(Transformed::yes(ident(match text {
            Some(text) if !value.data_type().is_numeric() && value.data_type() != DataType::Boolean => {
                format!("'{text}'")
            }
            text => text.unwrap_or("NULL".to_owned()),
        })))
    };
    expr.clone().transform(plain).map_or_else(|_| expr.clone(), |done| done.data)
}

/// A length of time for people.
pub fn duration(micros: i64) -> String {
    humantime::format_duration(std::time::Duration::from_micros(micros.unsigned_abs())).to_string()
}

impl ExplainNode {
    pub fn new(what: impl Into<String>, inputs: Vec<Self>) -> Self {
        Self { what: what.into(), inputs, ..Self::default() }
    }

    pub fn of_table(what: String, table: Loaded) -> Self {
        let outline = Self { table: Some(table), ..Self::new(what, Vec::new()) };
        outline.keeping("its rows", Some("they are read once, when the job starts"))
    }

    pub fn keeping(mut self, state: &str, freed: Option<&str>) -> Self {
        self.state = Some((state.to_owned(), freed.map(str::to_owned)));
        self
    }

    pub fn meter(&self) -> Meter {
        self.meter.clone()
    }

    /// The node that this is the outline of.
    pub fn operator(&self, operator: impl Operator + 'static, inputs: Vec<Node>) -> Node {
        Node::Operator { operator: Box::new(operator), inputs, name: self.what.clone(), meter: self.meter() }
    }

    pub fn figures(&self) -> StepFigures {
        let table = self.table.as_ref().and_then(|table| table.get());
        let (rows, bytes) = table.map_or(self.meter.read(), |it| (it.num_rows(), it.get_array_memory_size()));
        let (what, inputs) = (hide_secrets(&self.what).into(), self.inputs.iter().map(Self::figures).collect());
        StepFigures { what, rows, state_bytes: self.state.as_ref().map(|_| bytes), inputs }
    }

    /// The steps whose state nothing frees, each with what that is.
    pub fn unbounded(&self) -> Vec<String> {
        let own = self
            .state
            .iter()
            .filter(|(_, freed)| freed.is_none())
            .map(|(state, _)| format!("`{}` keeps {state}", self.what));
        own.chain(self.inputs.iter().flat_map(Self::unbounded)).collect()
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        self.write(&mut text, "", "");
        text
    }

    fn write(&self, text: &mut String, lead: &str, indent: &str) {
        let _ = writeln!(text, "{lead}{}", self.what);
        if let Some((state, freed)) = &self.state {
            let rail = if self.inputs.is_empty() { " " } else { "│" };
            let _ =
                writeln!(text, "{indent}{rail}    keeps {state}; {}", freed.as_deref().unwrap_or("nothing frees it"));
        }
        for (place, input) in self.inputs.iter().enumerate() {
            let (branch, rail) = if place + 1 == self.inputs.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            input.write(text, &format!("{indent}{branch}"), &format!("{indent}{rail}"));
        }
    }
}
