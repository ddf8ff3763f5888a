//! A plan in words, as a tree: what each node does, what it keeps, and what frees that.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::sync::LazyLock;

use bytesize::ByteSize;
use datafusion::arrow::datatypes::DataType;
use datafusion::common::ScalarValue;
use datafusion::common::tree_node::{Transformed, TreeNode};
use datafusion::logical_expr::{Expr, ident};
use regex::Regex;

use super::plan::{Cleanup, NodeId, PlanNode, Retention};
use crate::formats::cell_text;
use crate::operators::StateSize;
use crate::secret::hide_secrets;
use crate::sql::as_written;

/// A list of expressions is cut after this many characters.
const MAX_LIST_LENGTH: usize = 90;

/// One line of `weir check` or `EXPLAIN`, and the lines under it.
#[derive(Clone, Debug)]
pub struct ExplainNode {
    description: String,
    retention: Option<Retention>,
    /// The size of its state at the job's last checkpoint.
    size: Option<StateSize>,
    inputs: Vec<ExplainNode>,
}

/// What a node of a running pipeline has given, and what it holds.
#[derive(Clone, Copy, Debug)]
pub struct NodeUsage {
    pub rows: usize,
    pub state: StateSize,
}

/// A node of a running pipeline, as the dashboard shows it.
#[derive(Clone, Debug, serde::Serialize)]
pub struct NodeMetrics {
    #[serde(rename = "what")]
    description: String,
    rows: usize,
    state: Option<StateSize>,
    inputs: Vec<NodeMetrics>,
}

impl PlanNode {
    pub fn explain(&self) -> ExplainNode {
        self.explain_with(&BTreeMap::new())
    }

    /// The same tree, with the `sizes` that a checkpoint has of the state of its nodes, by their ids.
    pub fn explain_with(&self, sizes: &BTreeMap<usize, StateSize>) -> ExplainNode {
        let Some(description) = self.description.clone() else { return self.inputs[0].explain_with(sizes) };
        let inputs = self.inputs.iter().map(|input| input.explain_with(sizes)).collect();
        ExplainNode { description, retention: self.retention.clone(), size: sizes.get(&self.id.0).copied(), inputs }
    }

    /// The same tree as [`Self::explain`], with the `usage` of each node in a pipeline that was built from it.
    pub fn metrics(&self, usage: &dyn Fn(NodeId) -> NodeUsage) -> NodeMetrics {
        let Some(description) = &self.description else { return self.inputs[0].metrics(usage) };
        let NodeUsage { rows, state } = usage(self.id);
        NodeMetrics {
            description: hide_secrets(description).into(),
            rows,
            state: self.retention.is_some().then_some(state),
            inputs: self.inputs.iter().map(|input| input.metrics(usage)).collect(),
        }
    }
}

impl ExplainNode {
    pub fn new(description: String, inputs: Vec<Self>) -> Self {
        Self { description, retention: None, size: None, inputs }
    }

    /// A phrase for each node whose state nothing frees.
    pub fn unbounded(&self) -> Vec<String> {
        let mut phrases = Vec::new();
        if let Some(Retention { keeps, cleanup: Cleanup::Never }) = &self.retention {
            phrases.push(format!("`{}` keeps {keeps}", self.description));
        }
        phrases.extend(self.inputs.iter().flat_map(Self::unbounded));
        phrases
    }

    pub fn render(&self) -> String {
        let mut text = String::new();
        self.write(&mut text, "", "");
        text
    }

    /// `lead` starts the first line, and `indent` each later one.
    fn write(&self, text: &mut String, lead: &str, indent: &str) {
        let _ = writeln!(text, "{lead}{}", self.description);
        if let Some(Retention { keeps, cleanup }) = &self.retention {
            let rail = if self.inputs.is_empty() { " " } else { "│" };
            let _ = writeln!(text, "{indent}{rail}    keeps {keeps}; {}", cleanup_text(*cleanup));
            if let Some(size) = self.size {
                let memory = size_text(size.memory_bytes);
                let disk = size_text(size.disk_bytes);
                let _ = writeln!(text, "{indent}{rail}    had {memory} in memory and {disk} on disk");
            }
        }
        for (index, input) in self.inputs.iter().enumerate() {
            let is_last = index + 1 == self.inputs.len();
            let (branch, rail) = if is_last { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            input.write(text, &format!("{indent}{branch}"), &format!("{indent}{rail}"));
        }
    }
}

fn cleanup_text(cleanup: Cleanup) -> &'static str {
    match cleanup {
        Cleanup::Never => "nothing frees it",
        Cleanup::FixedSize => "it does not grow",
        Cleanup::ReadOnce => "they are read once, when the job starts",
        Cleanup::Watermark => "freed as time passes",
        Cleanup::WindowClose => "freed as each window closes",
        Cleanup::LastWindowClose => "freed as the last window of each closes",
        Cleanup::SessionEnd => "freed as each session ends",
        Cleanup::JoinExpiry => "freed once time has passed all that could match them",
    }
}

/// Expressions as a list for people.
pub fn expression_list<'a>(exprs: impl IntoIterator<Item = &'a Expr>) -> String {
    // The names that DataFusion gives to subqueries and to computed columns have its own words in them.
    static INTERNAL: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"\b__(?:correlated|scalar)_sq_\d+\.|\b__common_expr_\d+ AS |\b(?:U?Int\d+|Float\d+|Utf8(?:View)?|Boolean)\(([^()]*)\)")
            .expect("the pattern is valid")
    });
    let texts: Vec<_> = exprs.into_iter().map(|expr| with_plain_constants(expr).human_display().to_string()).collect();
    let text = INTERNAL.replace_all(&texts.join(", "), "$1").into_owned();
    match text.char_indices().nth(MAX_LIST_LENGTH) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text,
    }
}

/// `expr` with each constant as a name that reads as SQL, where DataFusion would show its type and fields.
fn with_plain_constants(expr: &Expr) -> Expr {
    let rewrite = |part: Expr| match as_written(part) {
        Expr::Literal(value, _) => Ok(Transformed::yes(ident(constant_text(&value)))),
        other => Ok(Transformed::yes(other)),
    };
    expr.clone().transform(rewrite).map_or_else(|_| expr.clone(), |done| done.data)
}

/// A constant for people.
pub fn constant_text(value: &ScalarValue) -> String {
    let text = value.to_array().ok().and_then(|array| cell_text(&array).ok()?.pop()?);
    let needs_quotes = !value.data_type().is_numeric() && value.data_type() != DataType::Boolean;
    match text {
        Some(text) if needs_quotes => format!("'{text}'"),
        Some(text) => text,
        None => "NULL".to_owned(),
    }
}

/// A number of bytes for people.
pub fn size_text(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

/// A length of time for people.
pub fn duration_text(micros: i64) -> String {
    humantime::format_duration(std::time::Duration::from_micros(micros.unsigned_abs())).to_string()
}
